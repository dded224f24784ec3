# Compiles and links each `cpp` block of the manual, as a function body that sees context.h.
if(NOT LOCKSTEP_BUILD_VOCODER)
  return()
endif()
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
add_custom_command(OUTPUT snippets.cpp DEPENDS extract.cmake ${pages} VERBATIM
  COMMAND "${CMAKE_COMMAND}" "-DPAGES=${pages}" -DOUTPUT=snippets.cpp
          -P "${CMAKE_CURRENT_SOURCE_DIR}/extract.cmake")

lockstep_add_test(docs SOURCES docs_test.cpp snippets.cpp LIBRARIES lockstep::plugin lockstep::vocoder)
target_compile_definitions(docs_tests PRIVATE LOCKSTEP_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
set_source_files_properties(snippets.cpp PROPERTIES COMPILE_OPTIONS "-Wno-shadow;-Wno-unused")
