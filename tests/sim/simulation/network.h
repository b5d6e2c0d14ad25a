#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "common/net/websocket.h"
#include "common/wire/messages.h"
#include "tests/sim/simulation/sim_process.h"

namespace allot::sim {

// The state of one direction between an agent and the coordinators.
struct ChannelConfig {
  Duration delay{};
  Duration jitter{};            // The maximum random addition to `delay`.
  double late_probability = 0;  // The probability of a further 200 ms, as after a retransmission.
  Time blocked_until;           // Messages are buffered until then, as TCP would do.
};

struct NetworkPath {
  ChannelConfig upstream;
  ChannelConfig downstream;
};

// One direction of a connection: it delivers in order, or not at all.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  // `blocked_until` blocks this connection in addition to `config`.
  Channel(EventQueue& events, Random& random, const ChannelConfig& config,
          const Time& blocked_until)
      : events_(events), random_(random), config_(config), blocked_until_(blocked_until) {}

  void send(EventQueue::Action delivery);
  // Discards the messages in flight, and all later ones.
  void drop_connection();

 private:
  void deliver_messages();

  EventQueue& events_;
  Random& random_;
  const ChannelConfig& config_;
  const Time& blocked_until_;
  std::deque<std::pair<Time, EventQueue::Action>> queue_;
  bool dropped_ = false;
};

// One end of a WebSocket connection. Its callbacks run as `process`.
class SimSocket : public std::enable_shared_from_this<SimSocket> {
 public:
  SimSocket(SimProcess& process, std::shared_ptr<Channel> output)
      : process_(process), output_(std::move(output)) {}

  // Runs `action` on the peer after the channel's delay, unless the peer has ended by then.
  void send_action(std::move_only_function<void(SimSocket&)> action);
  void send_message(std::string message);
  void handle_open();
  // Closes after the peer's close, or after kStepTimeout.
  void close_gracefully();
  // Closes at once, and runs no more callbacks. Messages that were sent are still delivered.
  void detach();
  // Runs on_close after `delay`, unless the socket has ended by then.
  void schedule_close(Duration delay);
  [[nodiscard]] bool is_open() const { return open_; }
  [[nodiscard]] Channel& get_output() const { return *output_; }

  net::WebSocket::Callbacks callbacks;
  std::weak_ptr<SimSocket> peer;
  // Sees, and may replace, each message that this end sends.
  std::function<void(std::string&)> intercept_message;

 private:
  void handle_close();

  SimProcess& process_;
  std::shared_ptr<Channel> output_;
  bool open_ = false;
  bool closing_ = false;
  bool ended_ = false;
};

// Wraps the server's end of a connection, for net::WebSocket's accepting constructor.
net::Upgrade make_upgrade(std::shared_ptr<SimSocket> socket);

// Injected bugs, with which tests show that the checker detects them.
struct BugInjection {
  std::function<void(AgentFrame&)> mutate_agent_frame;
  std::function<void(CoordinatorFrame&)> mutate_coordinator_frame;
  bool store_drops_buckets = false;
  bool store_drops_agents = false;
  bool store_drops_receipts = false;  // Of a standalone coordinator.
  Duration deadline_error{};          // Added to a member's ownership deadline.
  Duration clock_skew{};              // Added to the session clocks that a member reads.
};

}  // namespace allot::sim
