lockstep_add_test(c_api SOURCES c_api_test.cpp LIBRARIES lockstep::c lockstep_test_support)
