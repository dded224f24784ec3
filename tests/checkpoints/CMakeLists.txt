lockstep_add_test(checkpoints
  SOURCES added_state_test.cpp archives_test.cpp checkpoints_test.cpp epoch_end_test.cpp
          groups_test.cpp keeping_test.cpp parts_test.cpp
  LIBRARIES lockstep::plugin lockstep_test_support)
target_compile_definitions(checkpoints_tests PRIVATE LOCKSTEP_RUN="$<TARGET_FILE:lockstep-run>"
                           STORED_CHECKPOINT="${CMAKE_CURRENT_SOURCE_DIR}/version-1")
add_dependencies(checkpoints_tests lockstep-run test_trainer)

add_test(NAME checkpoints_deferred COMMAND checkpoints_tests --gtest_filter=EpochEnd.*:Groups.*)
set_tests_properties(checkpoints_deferred PROPERTIES TIMEOUT 1500 ENVIRONMENT LOCKSTEP_TEST_DEFER=1)
