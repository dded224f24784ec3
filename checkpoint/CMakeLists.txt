# The files alone.
lockstep_add_module(storage
  src/files/draft_files.cpp src/files/file.cpp src/files/folders.cpp src/files/json_formats.cpp
  src/files/locks.cpp src/files/model_folder.cpp src/files/publication.cpp src/files/saved.cpp
  src/files/saved_files.cpp src/files/snapshot.cpp src/files/source.cpp src/files/tensor_file.cpp)
target_link_libraries(lockstep_storage PUBLIC lockstep::core)

# Weights, optimizers and loss scale by name. It needs no World.
lockstep_add_module(state
  src/state/migration.cpp src/state/moments_loading.cpp src/state/roster.cpp
  src/state/state_loading.cpp src/state/state_saving.cpp src/state/waiting_groups.cpp src/state/weights.cpp)
target_link_libraries(lockstep_state PUBLIC lockstep_engine lockstep_storage)

# Saving, rescuing and loading on all ranks.
lockstep_add_module(checkpoint
  src/run.cpp src/generators.cpp
  src/loading/load.cpp src/loading/load_weights.cpp src/loading/restore.cpp
  src/loading/shared_files.cpp
  src/saving/collect.cpp src/saving/memory_room.cpp src/saving/relay.cpp
  src/saving/rescue_notes.cpp src/saving/rescuer.cpp src/saving/saver.cpp src/saving/staging.cpp)
target_link_libraries(lockstep_checkpoint PUBLIC lockstep_state lockstep::ddp)

if(PROJECT_IS_TOP_LEVEL)
  configure_file(convert.py "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/lockstep-convert" COPYONLY)
endif()
