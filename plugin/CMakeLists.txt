lockstep_add_module(plugin
  src/plugin.cpp src/plugin_hooks.cpp src/plugin_checkpoints.cpp src/plugin_resize.cpp
  src/shares.cpp src/stand_in.cpp src/weight_swaps.cpp
  src/capture/capture.cpp src/capture/observation.cpp src/capture/trace.cpp
  src/hooks/host_hooks.cpp src/hooks/rates.cpp src/hooks/ready_made/metrics_log.cpp
  src/hooks/ready_made/plateau_schedule.cpp src/hooks/ready_made/progress_line.cpp
  src/hooks/ready_made/tensorboard.cpp src/hooks/ready_made/weight_average.cpp)
target_link_libraries(lockstep_plugin PUBLIC
  lockstep::amp lockstep::ddp lockstep::samplers lockstep::checkpoint)

if(LOCKSTEP_CUDA)
  target_sources(lockstep_plugin PRIVATE src/capture/recorder_cuda.cpp)
  target_link_libraries(lockstep_plugin PRIVATE lockstep::cuda)
else()
  target_sources(lockstep_plugin PRIVATE src/capture/recorder_no_cuda.cpp)
endif()
