#pragma once

#include "agent/frontend/shared/frontend_listeners.h"

namespace allot::fuzz {

// A real runtime with the sample budgets, in an outage. Its loop has stopped, so frontends can be
// driven from the calling thread. Its state persists between inputs.
class OfflineAgent {
 public:
  OfflineAgent();

  agent::runtime::Runtime& get_runtime() { return *runtime_; }
  [[nodiscard]] const agent::runtime::FrontendListeners& get_listeners() const {
    return *listeners_;
  }

 private:
  std::optional<agent::runtime::Runtime> runtime_;
  std::optional<agent::runtime::FrontendListeners> listeners_;
};

// Feeds `bytes` to a new protocol instance in chunks whose size depends on bytes.size(). Then
// closes the connection, and returns the output.
std::string feed_protocol(const net::ProtocolFactory& make_protocol, std::string_view bytes);

}  // namespace allot::fuzz
