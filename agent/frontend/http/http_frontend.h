#pragma once

#include <deque>

#include "agent/frontend/http/gate_handler.h"
#include "agent/frontend/http/request_reader.h"
#include "agent/frontend/shared/frontend_listeners.h"
#include "common/net/worker.h"

namespace allot::agent::api {

// The agent's HTTP API. Constructed before the runtime's loops run, and used on all of them.
class HttpFrontend {
 public:
  // `listeners` is used only for authentication, and only while the loops run.
  HttpFrontend(runtime::Runtime& runtime, const runtime::FrontendListeners& listeners,
               std::size_t trusted_hops);

  [[nodiscard]] net::ProtocolFactory make_protocol_factory();
  // Serves only metrics and health, without authentication.
  [[nodiscard]] net::ProtocolFactory make_metrics_protocol_factory();

 private:
  struct PerLoopState {
    PerLoopState(runtime::Runtime& runtime, std::size_t loop_index, std::size_t trusted_hops);
    RequestReader reader;
    runtime::PendingRequestTable<http::DeferredReply> pending_checks;
    GateHandler gate_handler;
  };

  void handle_request(const http::Request& request, http::Exchange& exchange);
  [[nodiscard]] bool is_authorized(const http::Request& request) const;
  void route_request(const http::Request& request, http::Exchange& exchange);
  void handle_check(const http::Request& request, http::Exchange& exchange);
  void handle_settle_or_charge(const http::Request& request, http::Exchange& exchange);
  // Each returns false, and does nothing, for any other path.
  bool serve_health(const http::Request& request, http::Exchange& exchange);
  bool serve_metrics(const http::Request& request, http::Exchange& exchange);
  void start_scrape(std::size_t loop_index, http::Exchange& exchange);

  runtime::Runtime& runtime_;
  const runtime::FrontendListeners& listeners_;
  std::deque<PerLoopState> loop_states_;
  std::atomic<int> scrapes_in_flight_ = 0;
  net::Worker worker_;  // Renders the metrics.
};

}  // namespace allot::agent::api
