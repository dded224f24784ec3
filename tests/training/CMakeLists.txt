lockstep_add_test(training
  SOURCES auditor_test.cpp layout_test.cpp step_test.cpp
  LIBRARIES lockstep::training lockstep_test_support)
