# Limits an application by client address, with this budget:
#   {"limit": 100, "per_key": true,
#    "envoy": {"domain": "edge", "descriptor": [{"key": "remote_address"}]}}
# Clients connect to :8080, the application is at :3000, and the agent has
# --envoy-listen 127.0.0.1:7403. See docs/envoy.md.
static_resources:
  listeners:
    - address:
        socket_address: {address: 127.0.0.1, port_value: 8080}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: clients
                # Otherwise the client could set remote_address through X-Forwarded-For.
                use_remote_address: true
                route_config:
                  # Envoy would only append to the client's X-Forwarded-For.
                  request_headers_to_add:
                    - header: {key: X-Forwarded-For, value: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"}
                      append_action: OVERWRITE_IF_EXISTS_OR_ADD
                  virtual_hosts:
                    - name: application
                      domains: ["*"]
                      rate_limits:
                        - actions:
                            - remote_address: {}
                      routes:
                        - match: {prefix: /}
                          route: {cluster: application}
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: edge
                      # The default of 20 ms would allow checks that wait for a distant coordinator.
                      timeout: 2s
                      # Requests pass while the agent is down or rejects the token below.
                      # Set this to true to reject them.
                      failure_mode_deny: false
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: {cluster_name: allot}
                          # initial_metadata: [{key: allot-token, value: YOUR-CLIENT-TOKEN}]
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: application
      connect_timeout: 5s
      load_assignment:
        cluster_name: application
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 3000}
    - name: allot
      connect_timeout: 1s
      # A call that overflows these counts as a failure, so an overload would bypass the limit.
      circuit_breakers:
        thresholds:
          - {max_requests: 100000, max_pending_requests: 100000}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {max_concurrent_streams: 1024}
      load_assignment:
        cluster_name: allot
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 7403}
