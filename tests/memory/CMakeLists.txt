# What makes a model fit: recomputation, and sharded gradients.
lockstep_add_test(memory SOURCES recompute_test.cpp sharded_gradients_test.cpp
                  LIBRARIES lockstep::plugin lockstep_test_support)
