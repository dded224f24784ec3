# One training run from C++, C, Fortran and Python, against an installed Lockstep.
#   cmake -S examples/hosts -B hosts -DCMAKE_PREFIX_PATH=PREFIX && cmake --build hosts
#   lockstep-run -n 2 -- hosts/host_c FOLDER STEPS
cmake_minimum_required(VERSION 3.22)
project(Hosts LANGUAGES C CXX Fortran)

find_package(Lockstep REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(C_API REQUIRED IMPORTED_TARGET lockstep)

add_library(binding SHARED binding.cpp)
target_link_libraries(binding PRIVATE lockstep::torch)
if(TARGET lockstep::cuda)
  target_link_libraries(binding PRIVATE lockstep::cuda)
endif()

add_executable(host_cpp host.cpp)
target_link_libraries(host_cpp PRIVATE binding lockstep::plugin)

add_executable(host_c host.c)
set_target_properties(host_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(host_c PRIVATE -Wall -Wextra -pedantic -Werror)
target_link_libraries(host_c PRIVATE binding PkgConfig::C_API)

add_executable(host_fortran host.f90 interfaces.f90)
target_link_libraries(host_fortran PRIVATE binding PkgConfig::C_API)
