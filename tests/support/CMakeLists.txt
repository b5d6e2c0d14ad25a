# It links GTest::gtest, which has no main(), because the fuzzer and the benchmark have their own.
# A test that starts the project's programs also needs add_dependencies() on them.
allot_library(allot_test_support SOURCES *.cpp
  PUBLIC allot_net nlohmann_json::nlohmann_json PkgConfig::nghttp2
  PRIVATE absl::strings allot_http allot_model GTest::gtest OpenSSL::SSL)
target_compile_definitions(allot_test_support
  PRIVATE ALLOT_PROGRAMS="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")

foreach(alias allot_fleet allot_frame_client allot_test_cluster allot_test_etcd)
  add_library(${alias} ALIAS allot_test_support)
endforeach()
