find_package(GTest REQUIRED)
set(LOCKSTEP_PYTHON "" CACHE FILEPATH
    "A Python with torch, safetensors and tensorboard, for the tests that compare with them")

# The time goes into LibTorch either way, and assertions compile far faster at this level.
# It makes GCC see uninitialised values in every std::optional.
set(LOCKSTEP_TEST_COMPILE_OPTIONS $<$<NOT:$<CONFIG:Debug>>:-Og>
                                  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)

# lockstep_add_test(NAME SOURCES ... LIBRARIES ...) builds NAME_tests and registers it with CTest.
function(lockstep_add_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name}_tests ${arg_SOURCES})
  target_include_directories(${name}_tests PRIVATE "${PROJECT_SOURCE_DIR}/tests")
  target_link_libraries(${name}_tests PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  target_compile_options(${name}_tests PRIVATE ${LOCKSTEP_TEST_COMPILE_OPTIONS})
  lockstep_use_pch(${name}_tests)
  add_test(NAME ${name} COMMAND ${name}_tests)
  set_tests_properties(${name} PROPERTIES TIMEOUT 1500)
  if(LOCKSTEP_PYTHON)
    set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT "LOCKSTEP_PYTHON=${LOCKSTEP_PYTHON}")
  endif()
endfunction()

file(GLOB suites CONFIGURE_DEPENDS "*/CMakeLists.txt")
list(FILTER suites EXCLUDE REGEX "/consumer/CMakeLists.txt$")
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory("${folder}")
endforeach()
