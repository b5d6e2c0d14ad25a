#pragma once

#include <deque>

#include "agent/frontend/shared/frontend_listeners.h"
#include "agent/frontend/shared/pending_request_table.h"

namespace allot::agent::resp {

using PendingCheckTable = runtime::PendingRequestTable<net::ReplySlot>;

// Serves checks to Redis clients. Constructed before the runtime's loops run, and used on all of
// them.
class RespFrontend {
 public:
  // `listeners` is used only for authentication, and only while the loops run.
  RespFrontend(runtime::Runtime& runtime, const runtime::FrontendListeners& listeners);

  [[nodiscard]] net::ProtocolFactory make_protocol_factory();

 private:
  runtime::Runtime& runtime_;
  const runtime::FrontendListeners& listeners_;
  std::deque<PendingCheckTable> pending_checks_;  // Indexed by loop.
};

}  // namespace allot::agent::resp
