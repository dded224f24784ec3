lockstep_add_test(checkpoints SOURCES checkpoints_test.cpp
                  LIBRARIES lockstep::samplers lockstep_storage)
target_compile_definitions(checkpoints_tests PRIVATE LOCKSTEP_RUN="$<TARGET_FILE:lockstep-run>"
                           STORED_CHECKPOINT="${CMAKE_CURRENT_SOURCE_DIR}/version-1")
add_dependencies(checkpoints_tests lockstep-run test_trainer)
