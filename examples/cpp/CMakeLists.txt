cmake_minimum_required(VERSION 3.26)
project(hyperfuse_example LANGUAGES CXX)

find_package(hyperfuse 0.1 REQUIRED)
add_executable(example main.cpp)
target_link_libraries(example PRIVATE hyperfuse::hyperfuse)
