cmake_minimum_required(VERSION 4.4)
project(Allot VERSION 0.2.0 DESCRIPTION "A global quota service" LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "Allot needs GCC 16 or later, but ${CMAKE_CXX_COMPILER} is GCC "
                      "${CMAKE_CXX_COMPILER_VERSION}. See docs/install.md.")
endif()

option(ALLOT_TESTS "Build the tests and benchmarks" ON)
option(ALLOT_WERROR "Treat warnings as errors" OFF)
set(ALLOT_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 26)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON) # Lets ccache share objects between checkouts.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion
                    -Wno-missing-field-initializers $<$<BOOL:${ALLOT_WERROR}>:-Werror>)
# Debian's Abseil includes <ciso646>, which is a #warning since GCC 15.
add_compile_options(-Wno-cpp)
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # It takes the included source files for headers.
  add_compile_options(-Wno-subobject-linkage)
endif()
if(ALLOT_SANITIZE)
  set(sanitize_flag -fsanitize=${ALLOT_SANITIZE})
  add_compile_options(${sanitize_flag} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(${sanitize_flag})
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  # Clang builds only the fuzzers, and would otherwise take the system's libstdc++.
  execute_process(COMMAND g++ -print-libgcc-file-name OUTPUT_VARIABLE libgcc
                  COMMAND_ERROR_IS_FATAL ANY)
  cmake_path(GET libgcc PARENT_PATH gcc_directory)
  add_compile_options(--gcc-install-dir=${gcc_directory})
  add_link_options(--gcc-install-dir=${gcc_directory})
endif()
include_directories(${PROJECT_SOURCE_DIR})

find_package(absl REQUIRED)
find_package(Boost 1.81 CONFIG REQUIRED COMPONENTS json url)
find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(prometheus-cpp REQUIRED)
find_package(Protobuf REQUIRED)
find_package(spdlog REQUIRED)
find_package(SQLiteCpp REQUIRED)
find_package(Threads REQUIRED)
find_package(yaml-cpp REQUIRED)
foreach(name nghttp2 sodium xxhash zstd)
  pkg_check_modules(${name} REQUIRED IMPORTED_TARGET lib${name})
endforeach()
# Debian's SQLiteCpp headers use int64_t and uint32_t without including their header.
target_compile_options(SQLiteCpp INTERFACE "SHELL:-include cstdint")
# Its CMake package links SQLite::SQLite3, a name that CMake has deprecated.
set_target_properties(SQLiteCpp PROPERTIES INTERFACE_LINK_LIBRARIES SQLite3::SQLite3)

include(common/targets.cmake)
add_subdirectory(common)
add_subdirectory(coordinator)
add_subdirectory(agent)
if(ALLOT_TESTS)
  enable_testing()
endif()
add_subdirectory(tests)
include(deploy/package.cmake)
