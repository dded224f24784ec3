# Ordinary loops with no option set, which must give the one-process result or be refused.
lockstep_add_test(defaults
  SOURCES lost_gradients_test.cpp noise_test.cpp random_precision_test.cpp samples_test.cpp
          true_gradients_test.cpp
  LIBRARIES lockstep::plugin lockstep_test_support)

add_test(NAME defaults_deferred COMMAND defaults_tests)
set_tests_properties(defaults_deferred PROPERTIES TIMEOUT 1500 ENVIRONMENT LOCKSTEP_TEST_DEFER=1)
