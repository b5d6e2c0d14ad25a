#pragma once

#include <unordered_map>

#include "common/net/websocket.h"
#include "common/wire/codec.h"
#include "coordinator/runtime/coordinator_runtime.h"

namespace allot::coordinator {

// Further links are rejected. A cluster member may have two links to each agent.
inline constexpr std::size_t kMaxLinks = 32'768;

// Owns the agents' WebSockets, and converts between their messages and the runtime's frames. Used
// on the runtime's loop.
class LinkServer {
 public:
  struct LinkPeer {
    std::string address;
    std::string token;
  };

  LinkServer(net::Loop& loop, CoordinatorRuntime& runtime);

  [[nodiscard]] bool has_capacity() const { return links_.size() < kMaxLinks; }
  void accept_link(net::Upgrade upgrade, LinkPeer peer);
  // Closes the links whose tokens are no longer accepted.
  void revalidate_tokens(std::function_ref<bool(std::string_view token)> is_accepted);

 private:
  struct Link {
    LinkPeer peer;
    std::string log_label;
    Time expires_at;  // Extended by each frame.
    std::unique_ptr<net::WebSocket> socket;
    bool closing = false;
    bool shutting_down = false;
  };

  void handle_message(LinkId id, std::string_view bytes);
  // Closes the link and returns false unless the agent may use this store.
  bool admit_agent(Link& link, const Hello& hello);
  void send_frame(LinkId id, const CoordinatorFrame& frame);
  void send_error(Link& link, const CoordinatorFrame& frame);
  void reject_link(LinkId id, const std::string& reason);
  void handle_close(LinkId id, const std::string& reason);
  void close_expired_links();

  CoordinatorRuntime& runtime_;
  Codec codec_;
  AgentFrame frame_;
  std::unordered_map<LinkId, Link> links_;
  LinkId last_id_ = 0;
  net::Timer sweep_timer_;
};

}  // namespace allot::coordinator
