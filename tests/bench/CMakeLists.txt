# Built only when asked for, as run.sh does.
find_package(benchmark REQUIRED)

add_executable(empty-grpc EXCLUDE_FROM_ALL peers/empty_grpc.cpp)
target_link_libraries(empty-grpc PRIVATE allot_grpc)

add_executable(allot-bench EXCLUDE_FROM_ALL
  in_process_agent_pool.cpp load_tools.cpp system_resources.cpp main.cpp baseline_server.cpp system_under_test.cpp result_table.cpp
  cases/cluster.cpp cases/frontends.cpp cases/resource_usage.cpp cases/library.cpp cases/scale.cpp)
target_link_libraries(allot-bench PRIVATE
  Allot::agent absl::strings allot_agent_core allot_agent_runtime allot_fleet
  allot_test_cluster benchmark::benchmark CLI11::CLI11)
target_compile_definitions(allot-bench PRIVATE
  ALLOT_BENCH="${CMAKE_CURRENT_SOURCE_DIR}" ALLOT_EMPTY_GRPC="$<TARGET_FILE:empty-grpc>")
add_dependencies(allot-bench allot-agent allotctl allot-coordinator empty-grpc)
set_target_properties(allot-bench empty-grpc PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
