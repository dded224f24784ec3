cmake_minimum_required(VERSION 3.22)
project(Lockstep VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Mixed precision and data parallelism for LibTorch training loops")

option(LOCKSTEP_BUILD_VOCODER "Build the reference models and lockstep-vocoder"
       ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_BUILD_TESTS "Build the tests and the examples" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_WERROR "Treat compiler warnings as errors" OFF)
option(LOCKSTEP_PCH "Precompile LibTorch's headers once for all targets" ON)
set(LOCKSTEP_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(LockstepTorch)
include(LockstepCuda)
include(LockstepTargets)

add_subdirectory(kernels)
add_subdirectory(amp)
add_subdirectory(ddp)
add_subdirectory(samplers)
add_subdirectory(plugin)

if(LOCKSTEP_BUILD_VOCODER)
  add_subdirectory(reference_models)
endif()
if(LOCKSTEP_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
if(LOCKSTEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()

# What `make` builds: no tests, examples or benchmarks.
add_custom_target(lockstep_programs)
foreach(target lockstep_plugin lockstep-run lockstep-vocoder)
  if(TARGET ${target})
    add_dependencies(lockstep_programs ${target})
  endif()
endforeach()
