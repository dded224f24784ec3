lockstep_add_module(engine
  src/config.cpp src/engine.cpp src/loss_scaler.cpp src/resize.cpp
  src/casts/autocast.cpp src/casts/fp32_call.cpp src/casts/lossy_writes.cpp
  src/casts/operators.cpp src/casts/fp32_gradient_sums.cpp src/casts/scripts.cpp
  src/masters/master_forms.cpp src/masters/torch_save.cpp
  src/masters/weights.cpp src/masters/weights_lending.cpp
  src/moments/compact.cpp src/moments/fused_state.cpp src/moments/fused_state_io.cpp
  src/moments/step_counts_and_tables.cpp src/moments/optimizer_entry.cpp)
target_link_libraries(lockstep_engine PUBLIC lockstep::training)

if(LOCKSTEP_CUDA)
  target_sources(lockstep_engine PRIVATE src/casts/device_cuda.cpp)
  target_link_libraries(lockstep_engine PRIVATE lockstep::cuda)
else()
  target_sources(lockstep_engine PRIVATE src/casts/device_no_cuda.cpp)
endif()

# The front for one process. Its state_dict() has the names of a checkpoint.
lockstep_add_module(amp src/amp.cpp)
target_link_libraries(lockstep_amp PUBLIC lockstep_engine lockstep_state)
