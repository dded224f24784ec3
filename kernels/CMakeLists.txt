lockstep_add_module(kernels src/flat_buffer.cpp src/passes.cpp)
target_link_libraries(lockstep_kernels PUBLIC lockstep::core PRIVATE lockstep::openmp)

# Units that compute. Contraction would round differently on processors with and without FMA.
set(exact_math -fno-fast-math -ffp-contract=off -fno-math-errno)
function(lockstep_add_math source)
  target_sources(lockstep_kernels PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES SKIP_PRECOMPILE_HEADERS ON
    SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "${exact_math};${ARGN}")
endfunction()

lockstep_add_math(src/plan.cpp)
lockstep_add_math(src/cpu/cpu_backend.cpp -fopenmp)
lockstep_add_targets(lockstep_kernels src/cpu ${exact_math})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  lockstep_add_math(src/cpu/platform_x86.cpp)
else()
  lockstep_add_math(src/cpu/platform_other.cpp)
endif()

if(LOCKSTEP_CUDA)
  set(launches src/cuda/launch.cu src/cuda/launch_update.cu)
  target_sources(lockstep_kernels PRIVATE src/cuda/cuda_backend.cpp ${launches})
  # Every program holds these for three architectures, so they are compressed.
  set_source_files_properties(${launches} PROPERTIES SKIP_PRECOMPILE_HEADERS ON
    COMPILE_OPTIONS "-fmad=false;-ftz=true;-prec-div=true;-prec-sqrt=true;-Xfatbin=-compress-all")
  set_target_properties(lockstep_kernels PROPERTIES CUDA_STANDARD 17)
  target_link_libraries(lockstep_kernels PRIVATE lockstep::cuda)
else()
  target_sources(lockstep_kernels PRIVATE src/cuda/no_cuda.cpp)
endif()
