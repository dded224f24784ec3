lockstep_add_module(amp
  src/amp.cpp src/autocast.cpp src/compact.cpp src/config.cpp src/engine.cpp src/engine_io.cpp
  src/frozen_watch.cpp src/fused_state.cpp src/fused_state_io.cpp src/fused_state_plan.cpp
  src/host_state.cpp src/resize.cpp src/stored_names.cpp src/weights.cpp src/weights_io.cpp
  src/weights_precision.cpp src/widening.cpp)
target_link_libraries(lockstep_amp PUBLIC lockstep::training)

if(LOCKSTEP_CUDA)
  target_sources(lockstep_amp PRIVATE src/device_cuda.cpp)
  target_link_libraries(lockstep_amp PRIVATE lockstep::cuda)
else()
  target_sources(lockstep_amp PRIVATE src/device_no_cuda.cpp)
endif()
