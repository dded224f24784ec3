# Each example exits with 1 if it did not learn, so running it on two ranks tests it.
function(lockstep_add_example name)
  add_executable(example_${name} ${name}.cpp)
  target_link_libraries(example_${name} PRIVATE lockstep::plugin)
  target_compile_options(example_${name} PRIVATE $<$<NOT:$<CONFIG:Debug>>:-Og>
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  lockstep_use_pch(example_${name})
  add_test(NAME example_${name} COMMAND lockstep-run -n 2 -- $<TARGET_FILE:example_${name}> ${ARGN})
  set_tests_properties(example_${name} PROPERTIES TIMEOUT 300)
endfunction()

lockstep_add_example(stand_in)
lockstep_add_example(callbacks)

# A checkpoint left by an earlier test run would leave this one nothing to train.
set(checkpoints "${CMAKE_CURRENT_BINARY_DIR}/transformer_checkpoints")
lockstep_add_example(transformer "${checkpoints}" 120)
add_test(NAME example_transformer_clean COMMAND "${CMAKE_COMMAND}" -E rm -rf "${checkpoints}")
set_tests_properties(example_transformer_clean PROPERTIES FIXTURES_SETUP no_transformer_checkpoints)
set_tests_properties(example_transformer PROPERTIES FIXTURES_REQUIRED no_transformer_checkpoints)
