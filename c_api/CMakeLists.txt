# See Note [Two libraries].
add_library(lockstep_c_real MODULE src/calls.cpp src/json_options.cpp)
target_include_directories(lockstep_c_real PRIVATE include)
target_include_directories(lockstep_c_real SYSTEM PRIVATE ${LOCKSTEP_HEADER_LIBRARIES})
target_link_libraries(lockstep_c_real PRIVATE lockstep::plugin)
set_target_properties(lockstep_c_real PROPERTIES OUTPUT_NAME lockstep-torch
                      INSTALL_RPATH_USE_LINK_PATH ON)
# CMake would define a symbol that the precompiled header was made without.
set_target_properties(lockstep_c_real PROPERTIES DEFINE_SYMBOL "")
lockstep_use_pch(lockstep_c_real)

add_library(lockstep_c SHARED gate/gate.cpp)
add_library(lockstep::c ALIAS lockstep_c)
target_include_directories(lockstep_c
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE ../core/include ../ddp/include)
target_compile_definitions(lockstep_c PRIVATE BUILT_WITH="${LOCKSTEP_TORCH_VERSION}"
                           REAL_LIBRARY="$<TARGET_FILE_NAME:lockstep_c_real>")
target_link_libraries(lockstep_c PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(lockstep_c PROPERTIES OUTPUT_NAME lockstep EXPORT_NAME c SOVERSION 0)
add_dependencies(lockstep_c lockstep_c_real)

foreach(target lockstep_c lockstep_c_real)
  target_link_options(${target} PRIVATE
                      "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
endforeach()
