add_library(lockstep_storage STATIC checkpoint_files.cpp file.cpp folders.cpp json_formats.cpp
            model_folder.cpp publication.cpp safetensors.cpp saved.cpp)
set_target_properties(lockstep_storage PROPERTIES EXPORT_NAME storage)
target_include_directories(lockstep_storage
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/plugin/include>)
target_include_directories(lockstep_storage SYSTEM PRIVATE ${LOCKSTEP_HEADER_LIBRARIES})
target_link_libraries(lockstep_storage PUBLIC lockstep::core)
lockstep_use_pch(lockstep_storage)
