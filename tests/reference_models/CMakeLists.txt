if(NOT LOCKSTEP_BUILD_VOCODER)
  return()
endif()

lockstep_add_test(reference_models
  SOURCES data_test.cpp fixtures.cpp models_test.cpp settings_test.cpp synthesis_test.cpp
  LIBRARIES lockstep_vocoder_program)
