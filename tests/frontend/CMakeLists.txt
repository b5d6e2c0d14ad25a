# resp_test.cpp is part of e2e_test.
allot_test(library_test LABEL e2e SOURCES library_test.cpp LIBRARIES Allot::agent allot_test_support)
add_dependencies(library_test allot-agent allot-coordinator)
target_compile_definitions(library_test PRIVATE
  ALLOT_BUILD="${PROJECT_BINARY_DIR}" ALLOT_CMAKE="${CMAKE_COMMAND}"
  ALLOT_COMPILER="${CMAKE_CXX_COMPILER}" ALLOT_EXAMPLE="${CMAKE_CURRENT_SOURCE_DIR}/example"
  ALLOT_FLAGS="${sanitize_flag}")

# The tests build these against an installed copy. This is for the linters.
add_library(allot_example OBJECT example/main.cpp ../package/consumer.cpp)
set_target_properties(allot_example PROPERTIES CXX_STANDARD 20 UNITY_BUILD OFF)
target_link_libraries(allot_example PRIVATE Allot::agent)
