if(NOT LOCKSTEP_BUILD_VOCODER)
  message(STATUS "Lockstep: no benchmarks, since they need LOCKSTEP_BUILD_VOCODER")
  return()
endif()
find_package(benchmark REQUIRED)

add_executable(lockstep-bench-passes passes_benchmark.cpp)
target_link_libraries(lockstep-bench-passes
  PRIVATE lockstep::kernels lockstep::reference_models benchmark::benchmark_main)
lockstep_use_pch(lockstep-bench-passes)
