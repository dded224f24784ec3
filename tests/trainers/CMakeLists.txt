lockstep_add_test(trainers
  SOURCES batch_losses_test.cpp buffers_test.cpp closures_test.cpp earlier_archives_test.cpp
          earlier_checkpoints_test.cpp fine_tuning_test.cpp loop.cpp masters_test.cpp
          models_test.cpp pretrained_test.cpp
          replacement_test.cpp resize_test.cpp stock_modules.cpp stock_test.cpp
          written_weights_test.cpp
  LIBRARIES lockstep::plugin lockstep_test_support)
target_compile_definitions(trainers_tests PRIVATE
  EARLIER_CHECKPOINTS="${CMAKE_CURRENT_SOURCE_DIR}/version-1")

add_test(NAME trainers_deferred COMMAND trainers_tests
         --gtest_filter=Buffers.*:Closure.*:Forward.*:Frozen.*:Masters.*:Replacement.*:Resize.*)
set_tests_properties(trainers_deferred PROPERTIES TIMEOUT 1500 ENVIRONMENT LOCKSTEP_TEST_DEFER=1)
