add_subdirectory(src/storage)

lockstep_add_module(plugin
  src/checkpoints.cpp src/hooks.cpp src/plugin.cpp src/plugin_hooks.cpp src/stand_in.cpp
  src/state_transfer.cpp)
target_link_libraries(lockstep_plugin PUBLIC
  lockstep::amp lockstep::ddp lockstep::samplers lockstep_storage)
