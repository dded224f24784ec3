# The program that the tests of checkpoints and of clusters start under real launchers.
add_executable(test_trainer main.cpp)
target_link_libraries(test_trainer PRIVATE lockstep::plugin)
target_compile_options(test_trainer PRIVATE ${LOCKSTEP_TEST_COMPILE_OPTIONS})
lockstep_use_pch(test_trainer)
