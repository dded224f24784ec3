lockstep_add_test(plugin
  SOURCES aborts_test.cpp capture_test.cpp cleanups_test.cpp
          displays_test.cpp edits_test.cpp events.cpp graph_test.cpp hooks_test.cpp
          host_failures_test.cpp loop_test.cpp mistakes_test.cpp precision_test.cpp
          random_programs_test.cpp rescue_test.cpp rest_test.cpp resume_test.cpp rules_test.cpp
          saves_test.cpp scenario.cpp schedules_test.cpp
          shared_settings_test.cpp stand_in_test.cpp trace_test.cpp
  LIBRARIES lockstep::plugin lockstep_test_support)
target_include_directories(plugin_tests PRIVATE "${PROJECT_SOURCE_DIR}/plugin/src")

# On a GPU a step's result is known a step late. This takes that path on the CPU.
add_test(NAME plugin_deferred
         COMMAND plugin_tests
         --gtest_filter=Capture.*:Edit.*:Hooks.*:HostFailure.*:Rest.*:Precision.*:Rescue.*:Resume.*:Rules.*:Saves.*:Schedules.*:StandIn.*:Loop.Join*)
set_tests_properties(plugin_deferred PROPERTIES TIMEOUT 1500 ENVIRONMENT LOCKSTEP_TEST_DEFER=1)
