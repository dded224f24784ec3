# The same bits on any number of ranks.
lockstep_add_test(shares SOURCES same_bits_test.cpp loops_test.cpp
                  LIBRARIES lockstep::plugin lockstep_test_support)
