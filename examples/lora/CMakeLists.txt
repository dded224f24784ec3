# Against an installed Lockstep:
#   cmake -S examples/lora -B lora -DCMAKE_PREFIX_PATH=PREFIX && cmake --build lora
cmake_minimum_required(VERSION 3.22)
project(Lora LANGUAGES CXX)

find_package(Lockstep REQUIRED)
add_executable(lora lora.cpp)
target_link_libraries(lora PRIVATE lockstep::plugin)
