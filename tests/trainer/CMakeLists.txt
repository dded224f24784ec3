# The program that the tests of checkpoints and of clusters start under real launchers.
add_executable(test_trainer main.cpp)
target_link_libraries(test_trainer PRIVATE lockstep::plugin)
target_compile_options(test_trainer PRIVATE ${LOCKSTEP_TEST_COMPILE_OPTIONS})
lockstep_use_pch(test_trainer)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  # Its compile options, such as -pthread, would not fit the precompiled header.
  target_include_directories(test_trainer SYSTEM PRIVATE ${MPI_CXX_INCLUDE_DIRS})
  target_compile_definitions(test_trainer PRIVATE TRAINER_HAS_MPI ${MPI_CXX_COMPILE_DEFINITIONS})
  target_link_libraries(test_trainer PRIVATE ${MPI_CXX_LIBRARIES})
endif()
