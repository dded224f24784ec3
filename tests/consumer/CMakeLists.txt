# A user's project. It takes Lockstep from an installation, or from the git URL in LOCKSTEP_URL.
cmake_minimum_required(VERSION 3.22)
project(Consumer LANGUAGES CXX)

function(describe_flags result)
  get_directory_property(options COMPILE_OPTIONS)
  get_directory_property(definitions COMPILE_DEFINITIONS)
  get_directory_property(link_options LINK_OPTIONS)
  set(${result} "${CMAKE_CXX_FLAGS}|${CMAKE_CXX_FLAGS_RELEASE}|${CMAKE_EXE_LINKER_FLAGS}|\
${CMAKE_BUILD_TYPE}|${CMAKE_CXX_STANDARD}|${CMAKE_CXX_COMPILER_LAUNCHER}|\
${CMAKE_RUNTIME_OUTPUT_DIRECTORY}|${options}|${definitions}|${link_options}" PARENT_SCOPE)
endfunction()
describe_flags(before)

if(LOCKSTEP_URL)
  include(FetchContent)
  FetchContent_Declare(Lockstep GIT_REPOSITORY "${LOCKSTEP_URL}" GIT_TAG "${LOCKSTEP_COMMIT}")
  FetchContent_MakeAvailable(Lockstep)
else()
  find_package(Lockstep 0.1 REQUIRED)
endif()

add_executable(train train.cpp)
target_link_libraries(train PRIVATE lockstep::plugin)

if(TARGET lockstep::vocoder)
  add_executable(speak speak.cpp)
  target_link_libraries(speak PRIVATE lockstep::vocoder)
endif()

# The rest is for the tests.
describe_flags(after)
if(NOT before STREQUAL after)
  message(FATAL_ERROR "Lockstep changed this project's flags from ${before} to ${after}")
endif()
if(TARGET lockstep-vocoder OR TARGET samplers_tests)
  message(FATAL_ERROR "Lockstep brought its vocoder or its tests")
endif()
foreach(target amp ddp samplers launch lockstep-run)
  if(NOT TARGET lockstep::${target})
    message(FATAL_ERROR "lockstep::${target} is missing")
  endif()
endforeach()
file(GENERATE OUTPUT launcher CONTENT "$<TARGET_FILE:lockstep::lockstep-run>")
file(GENERATE OUTPUT includes
     CONTENT "-isystem$<JOIN:$<TARGET_PROPERTY:lockstep::torch,INTERFACE_INCLUDE_DIRECTORIES>,\n-isystem>")
