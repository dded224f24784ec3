# The models and their features. From the kernels they take the lanes, and from training recompute().
lockstep_add_module(reference_models
  src/coupling.cpp src/features.cpp src/flow_steps.cpp src/flowavenet.cpp src/flowavenet_layers.cpp
  src/fused/launch.cpp src/gated_network.cpp src/gated_pass.cpp src/joined_weights.cpp
  src/layers.cpp src/matrix_product.cpp src/mel_scale.cpp src/vocoder.cpp src/waveglow.cpp
  src/whitening.cpp)
target_link_libraries(lockstep_reference_models PUBLIC lockstep::kernels
                      PRIVATE lockstep::openmp lockstep::training)

lockstep_add_targets(lockstep_reference_models src/fused -fno-fast-math -ffp-contract=fast
                     -fno-math-errno WIDE -mfma)
set_source_files_properties(src/fused/launch.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS -fopenmp)
if(LOCKSTEP_CUDA)
  target_sources(lockstep_reference_models PRIVATE src/fused/target_cuda.cu)
  # Without contraction, a loop's aligned and unaligned forms give the same bits.
  set_source_files_properties(src/fused/target_cuda.cu PROPERTIES SKIP_PRECOMPILE_HEADERS ON
    COMPILE_OPTIONS "-Xfatbin=-compress-all;-fmad=false")
  set_source_files_properties(src/fused/launch.cpp PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_FUSED_CUDA)
  set_target_properties(lockstep_reference_models PROPERTIES CUDA_STANDARD 17)
  target_link_libraries(lockstep_reference_models PRIVATE lockstep::cuda)
endif()

add_subdirectory(library)
add_subdirectory(program)
