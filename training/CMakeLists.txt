lockstep_add_module(training
  src/lamb.cpp src/options.cpp
  src/model/buffer_copies.cpp src/model/buffer_guard.cpp src/model/master.cpp
  src/model/model_scan.cpp src/model/named_tensor.cpp src/model/optimizers.cpp
  src/model/deferred.cpp src/model/packed_rest.cpp src/model/parameter_matching.cpp
  src/model/parameter_groups.cpp
  src/model/parameters.cpp src/archives/archive.cpp src/archives/pickle.cpp src/archives/zip.cpp
  src/gradients/auditor.cpp src/gradients/gradient_fp32_sums.cpp
  src/gradients/gradient_gather.cpp src/gradients/backward_passes.cpp
  src/gradients/backward_replay.cpp src/gradients/gradients.cpp src/gradients/layout.cpp
  src/gradients/graph.cpp src/gradients/own_steps.cpp src/gradients/true_gradients.cpp
  src/gradients/engine_hooks.cpp src/gradients/scale_leaks.cpp src/gradients/visit.cpp
  src/gradients/gradient_parts.cpp src/gradients/placeholder.cpp
  src/recompute/footprint.cpp src/recompute/recompute.cpp
  src/step/intake.cpp src/step/step_audit.cpp
  src/step/plain_updater.cpp src/step/step.cpp src/step/step_backward.cpp src/step/step_closure.cpp
  src/step/step_errors.cpp src/step/step_final_gradients.cpp src/step/step_meetings.cpp
  src/step/step_result.cpp src/step/step_shares.cpp src/step/step_state.cpp
  src/step/workspace.cpp)
target_link_libraries(lockstep_training PUBLIC lockstep::kernels)
# The rules' coefficients must have the same bits on processors with and without FMA.
set_source_files_properties(src/model/optimizers.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-fno-fast-math;-ffp-contract=off")
