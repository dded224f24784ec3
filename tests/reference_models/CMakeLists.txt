if(NOT LOCKSTEP_BUILD_VOCODER)
  return()
endif()

lockstep_add_test(reference_models
  SOURCES compare_test.cpp data_test.cpp fixtures.cpp fused_engines.cpp fused_test.cpp
          gpu_program_test.cpp gpu_shape_test.cpp limits_test.cpp models_test.cpp output_test.cpp
          own_voice_test.cpp pipeline_test.cpp precision_test.cpp process.cpp products_test.cpp
          published_test.cpp recordings_test.cpp resume_test.cpp settings_test.cpp
          synthesis_test.cpp train_test.cpp users_files_test.cpp variants_test.cpp
  LIBRARIES lockstep_vocoder_program lockstep_test_support)
target_include_directories(reference_models_tests
  PRIVATE "${PROJECT_SOURCE_DIR}/reference_models/src")
add_executable(deferring-vocoder "${PROJECT_SOURCE_DIR}/reference_models/program/main.cpp")
target_link_libraries(deferring-vocoder
  PRIVATE lockstep_test_defer lockstep_vocoder_program lockstep::launch)
lockstep_use_pch(deferring-vocoder)
add_dependencies(reference_models_tests lockstep-run lockstep-vocoder deferring-vocoder)
target_compile_definitions(reference_models_tests PRIVATE
  LOCKSTEP_RUN="$<TARGET_FILE:lockstep-run>" LOCKSTEP_VOCODER="$<TARGET_FILE:lockstep-vocoder>"
  DEFERRING_VOCODER="$<TARGET_FILE:deferring-vocoder>"
  LOCKSTEP_CONVERT="${PROJECT_SOURCE_DIR}/checkpoint/convert.py"
  VOCODER_RECIPE="${PROJECT_SOURCE_DIR}/docs/speech.json"
  VOCODER_TEST_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
