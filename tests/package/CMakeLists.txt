if(NOT LOCKSTEP_INSTALL OR NOT TARGET lockstep_plugin)
  return()
endif()
foreach(way install archive fetch mismatch headers hosts lora)
  add_test(NAME package_${way} COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/check.sh" ${way})
  set_tests_properties(package_${way} PROPERTIES TIMEOUT 1800 SKIP_RETURN_CODE 77 ENVIRONMENT
    "SOURCE=${PROJECT_SOURCE_DIR};BUILD=${PROJECT_BINARY_DIR};TORCH=${LOCKSTEP_TORCH_ROOT};\
CXX=${CMAKE_CXX_COMPILER};CUDA=${LOCKSTEP_CUDA};CUDACXX=${CMAKE_CUDA_COMPILER};\
PYTHON=${LOCKSTEP_PYTHON}")
endforeach()
