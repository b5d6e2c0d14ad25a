#pragma once

#include <deque>

#include "common/wire/messages.h"
#include "common/wire/shard.h"

namespace allot::agent {

// The agent's end of one link: the handshake, acknowledgements and timeouts. Not thread-safe.
class Session {
 public:
  void handle_connect(Hello hello, Time now);
  // If `error` is not empty, the driver has yet to close the link.
  void close(std::string error) {
    *this = {};
    error_ = std::move(error);
  }
  // Returns false if `frame` is to be ignored. get_error() is then set if the link must close.
  bool handle_frame(const CoordinatorFrame& frame, Time now);
  // On kCatalogLink, call it only once the full catalog has arrived.
  void mark_open() { state_ = State::kOpen; }

  [[nodiscard]] bool is_up() const { return is_open() && !suspected_; }
  [[nodiscard]] bool is_open() const { return state_ == State::kOpen; }
  [[nodiscard]] const std::string& get_error() const { return error_; }
  [[nodiscard]] const HelloAck& get_hello_ack() const { return hello_ack_; }
  // The last one that the coordinator sent.
  [[nodiscard]] const ShardMap& get_shard_map() const { return shard_map_; }
  [[nodiscard]] std::uint32_t get_fleet_size() const { return fleet_size_; }
  [[nodiscard]] Duration get_round_trip() const { return round_trip_; }
  [[nodiscard]] std::uint64_t get_acknowledged_sequence() const { return acknowledged_sequence_; }

  // Requests that a frame be sent, even an empty one.
  void request_frame() { frame_requested_ |= is_open(); }
  // The same, unless a frame is still unacknowledged.
  void request_frame_if_idle() { frame_requested_ |= unacknowledged_frames_.empty(); }
  [[nodiscard]] bool is_frame_requested() const { return frame_requested_; }
  [[nodiscard]] bool has_capacity() const { return unacknowledged_bytes_ < 2 * kTargetFrameBytes; }
  void begin_frame(AgentFrame& frame) const;
  void record_sent_frame(const AgentFrame& frame, std::size_t bytes, Time now);

  [[nodiscard]] Time get_deadline() const;
  void tick(Time now);

  ShardSet shards;  // The shards whose reports this link carries.
  // Shards that a newer owner announced before this coordinator released them.
  ShardSet superseded_shards;
  // The frame with `synced`, which follows the reports of newly acquired shards, is not yet sent.
  bool syncing = false;
  std::optional<std::uint64_t> shutdown_sequence;  // Of the shutdown frame, once it is sent.

 private:
  enum class State : std::uint8_t { kClosed, kHelloSent, kHelloAcked, kOpen };
  struct SentFrame {
    std::uint64_t sequence;
    Time sent_at;
    std::size_t bytes;
  };

  void handle_hello_ack(const HelloAck& hello_ack);
  void handle_shard_map(ShardMap map);
  void handle_acknowledgement(std::uint64_t sequence, Time now);
  [[nodiscard]] Time get_ack_wait_start() const;

  Hello hello_;
  State state_ = State::kClosed;
  bool suspected_ = false;
  bool frame_requested_ = false;
  std::string error_;
  HelloAck hello_ack_;
  ShardMap shard_map_;
  Epoch epoch_ = 0;
  std::uint64_t acknowledged_sequence_ = 0;
  std::deque<SentFrame> unacknowledged_frames_;
  std::size_t unacknowledged_bytes_ = 0;
  Time last_received_at_;
  Time last_sent_at_;
  Duration round_trip_{};
  std::uint32_t fleet_size_ = 0;
};

}  // namespace allot::agent
