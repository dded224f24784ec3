lockstep_add_test(clusters SOURCES clusters_test.cpp LIBRARIES lockstep::samplers)
target_compile_definitions(clusters_tests PRIVATE LOCKSTEP_RUN="$<TARGET_FILE:lockstep-run>"
                           TWO_HOSTS="${CMAKE_CURRENT_SOURCE_DIR}/two_hosts.sh"
                           PORT_FORWARD="${CMAKE_CURRENT_SOURCE_DIR}/port_forward.py")
add_dependencies(clusters_tests lockstep-run test_trainer)
