find_package(nlohmann_json 3.9 REQUIRED)
find_path(LOCKSTEP_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

add_library(lockstep_storage STATIC checkpoint_files.cpp file.cpp json_formats.cpp safetensors.cpp saved.cpp)
set_target_properties(lockstep_storage PROPERTIES EXPORT_NAME storage)
target_include_directories(lockstep_storage
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/plugin/include>
         $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels/include>)
# Both libraries are only headers, so an installed Lockstep does not need them.
target_include_directories(lockstep_storage SYSTEM PRIVATE "${LOCKSTEP_XXHASH_INCLUDE_DIR}"
  $<TARGET_PROPERTY:nlohmann_json::nlohmann_json,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(lockstep_storage PUBLIC lockstep::torch)
lockstep_use_pch(lockstep_storage)
