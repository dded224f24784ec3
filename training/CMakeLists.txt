lockstep_add_module(training
  src/auditor.cpp src/buffer_guard.cpp src/forward_watch.cpp
  src/gradient_gather.cpp src/gradient_hooks.cpp src/gradient_replay.cpp
  src/gradients.cpp src/lamb.cpp src/layout.cpp src/model_scan.cpp src/named_tensor.cpp
  src/optimizers.cpp src/parameter_matching.cpp src/parameters.cpp src/plain_updater.cpp
  src/step.cpp src/step_backward.cpp src/step_closure.cpp src/step_result.cpp src/workspace.cpp)
target_link_libraries(lockstep_training PUBLIC lockstep::kernels)
# The rules' coefficients must have the same bits on processors with and without FMA.
set_source_files_properties(src/optimizers.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-fno-fast-math;-ffp-contract=off")
