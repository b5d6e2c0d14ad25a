add_library(allot_fuzz_targets STATIC
  value_parser.cpp budgets.cpp frontends.cpp envoy.cpp link.cpp offline_agent.cpp script.cpp stored_formats.cpp
  fuzz_target.cpp)
target_link_libraries(allot_fuzz_targets
  PUBLIC allot_process
  PRIVATE allot_agent_frontends allot_budget_text
          allot_coordinator_core allot_ctl allot_etcd_store allot_frame_client allot_test_support
          protobuf::libprotobuf)

add_library(allot_fuzz_entry OBJECT libfuzzer_hooks.cpp)
target_link_libraries(allot_fuzz_entry PUBLIC allot_fuzz_targets)

if(ALLOT_SANITIZE MATCHES fuzzer)
  add_executable(allot-fuzz)
  target_link_libraries(allot-fuzz PRIVATE allot_fuzz_entry)
  target_link_options(allot-fuzz PRIVATE -fsanitize=fuzzer)
  # No input reaches the sockets, and optimising them under sanitizers takes minutes.
  target_compile_options(allot_net PRIVATE -O0)
endif()
