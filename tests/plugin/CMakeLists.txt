lockstep_add_test(plugin
  SOURCES graph_test.cpp hooks_test.cpp loop_test.cpp mistakes_test.cpp precision_test.cpp
          random_programs_test.cpp scenario.cpp stand_in_test.cpp
  LIBRARIES lockstep::plugin lockstep_test_support)
