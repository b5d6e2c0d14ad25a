# allot-sim is for users too, so it is built even without the tests.
add_subdirectory(sim)
if(NOT ALLOT_TESTS)
  return()
endif()

find_package(GTest REQUIRED)
include(GoogleTest)

# pkg-config takes 20 s to walk gRPC's dependencies, and its CMake package requires protoc's plugins.
add_library(allot_grpc INTERFACE)
target_link_libraries(allot_grpc INTERFACE grpc++ grpc gpr absl::synchronization)

# Each target adds about 10 s to each CI build, so the tests share a few programs. A program is
# compiled as one file, so the file-local names of its sources must differ.
# allot_test(NAME LABEL label SOURCES file... LIBRARIES target...)
function(allot_test name)
  cmake_parse_arguments(ARG "" "LABEL" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} GTest::gmock_main)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES LABELS ${ARG_LABEL} TIMEOUT 300 ENVIRONMENT RC_PARAMS=seed=1)
endfunction()

add_subdirectory(support)
add_subdirectory(unit)
add_subdirectory(e2e)
add_subdirectory(proxies)
add_subdirectory(fuzz)
add_subdirectory(frontend)
add_subdirectory(bench)
