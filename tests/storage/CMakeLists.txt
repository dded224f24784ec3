lockstep_add_test(storage SOURCES checkpoint_files_test.cpp safetensors_test.cpp
                  LIBRARIES lockstep_storage)
target_compile_definitions(storage_tests PRIVATE STORAGE_TEST_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
