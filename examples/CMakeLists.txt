function(lockstep_build_example name)
  add_executable(example_${name} ${name}.cpp)
  target_link_libraries(example_${name} PRIVATE lockstep::plugin)
  target_compile_options(example_${name} PRIVATE $<$<NOT:$<CONFIG:Debug>>:-Og>
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  lockstep_use_pch(example_${name})
endfunction()

# Each example exits with 1 if it did not learn, so running it on two ranks tests it.
function(lockstep_add_example name)
  lockstep_build_example(${name})
  add_test(NAME example_${name} COMMAND lockstep-run -n 2 -- $<TARGET_FILE:example_${name}> ${ARGN})
  set_tests_properties(example_${name} PROPERTIES TIMEOUT 300)
endfunction()

lockstep_add_example(stand_in)
lockstep_add_example(callbacks)

# A checkpoint left by an earlier test run would leave these nothing to train.
set(checkpoints "${CMAKE_CURRENT_BINARY_DIR}/checkpoints")
lockstep_add_example(transformer "${checkpoints}/transformer" 120)
lockstep_add_example(splats "${checkpoints}/splats")
add_test(NAME examples_clean COMMAND "${CMAKE_COMMAND}" -E rm -rf "${checkpoints}")
set_tests_properties(examples_clean PROPERTIES FIXTURES_SETUP no_checkpoints)
set_tests_properties(example_transformer example_splats PROPERTIES FIXTURES_REQUIRED no_checkpoints)

lockstep_build_example(fine_tune)
if(LOCKSTEP_PYTHON)
  add_test(NAME example_fine_tune COMMAND "${LOCKSTEP_PYTHON}"
           "${CMAKE_CURRENT_SOURCE_DIR}/fine_tune.py" $<TARGET_FILE_DIR:example_fine_tune>)
  set_tests_properties(example_fine_tune PROPERTIES TIMEOUT 300)
endif()

# These are projects of their own, which the package's tests build. This gives linters their flags.
add_library(example_projects OBJECT EXCLUDE_FROM_ALL hosts/binding.cpp hosts/host.cpp lora/lora.cpp)
target_link_libraries(example_projects PRIVATE lockstep::plugin)
