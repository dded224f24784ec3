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
