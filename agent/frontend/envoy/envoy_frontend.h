#pragma once

#include <memory>
#include <vector>

#include "agent/frontend/shared/frontend_listeners.h"

namespace allot::agent::envoy {

// Serves Envoy's rate limit service and the gRPC health check. Constructed before the runtime's
// loops run, and used on all of them.
class EnvoyFrontend {
 public:
  // `listeners` is used only for authentication, and only while the loops run.
  EnvoyFrontend(runtime::Runtime& runtime, const runtime::FrontendListeners& listeners);
  ~EnvoyFrontend();

  [[nodiscard]] net::ProtocolFactory make_protocol_factory();

 private:
  class PerLoopState;
  std::vector<std::unique_ptr<PerLoopState>> loop_states_;
};

}  // namespace allot::agent::envoy
