lockstep_add_test(launcher SOURCES environment_test.cpp launcher_test.cpp
                  LIBRARIES lockstep_environment lockstep_launch)
target_compile_definitions(launcher_tests PRIVATE LOCKSTEP_RUN="$<TARGET_FILE:lockstep-run>")
add_dependencies(launcher_tests lockstep-run)
