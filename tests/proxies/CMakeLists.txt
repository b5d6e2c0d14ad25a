# Debian puts two of them in /usr/sbin, which is not on a user's PATH.
find_program(CADDY caddy REQUIRED)
find_program(HAPROXY haproxy REQUIRED)
find_program(NGINX nginx REQUIRED)
set(ENVOY ${PROJECT_SOURCE_DIR}/build/tools/envoy/envoy/_bin/envoy
    CACHE FILEPATH "The Envoy of the tests; install_envoy.sh installs the default")
allot_test(proxy_test LABEL e2e SOURCES envoy_test.cpp grpc_client.cpp proxy_test.cpp reverse_proxy.cpp
           LIBRARIES absl::strings allot_agent_frontends allot_grpc allot_test_support)
target_compile_definitions(proxy_test PRIVATE
  CONFIGS="${PROJECT_SOURCE_DIR}/deploy/proxies"
  CADDY="${CADDY}" ENVOY="${ENVOY}" HAPROXY="${HAPROXY}" NGINX="${NGINX}")
add_dependencies(proxy_test allot-agent allot-coordinator)
