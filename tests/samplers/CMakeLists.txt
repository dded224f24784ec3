lockstep_add_test(samplers SOURCES samplers_test.cpp LIBRARIES lockstep::samplers)
target_compile_definitions(samplers_tests PRIVATE SAMPLERS_TEST_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
