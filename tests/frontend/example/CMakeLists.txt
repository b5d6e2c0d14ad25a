cmake_minimum_required(VERSION 3.16)
project(Example CXX)

find_package(Allot 0.1 REQUIRED)

add_executable(example main.cpp)
target_link_libraries(example PRIVATE Allot::agent)
