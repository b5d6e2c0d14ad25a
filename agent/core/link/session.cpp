#include "agent/core/link/session.h"

#include <algorithm>

namespace allot::agent {
namespace {

using namespace std::chrono_literals;

constexpr Duration kPingInterval = 1s;
constexpr Duration kSuspectTimeout = 250ms;
// A new connection detects a recovered network sooner than TCP's retransmissions would.
constexpr Duration kLinkTimeout = 1500ms;

}  // namespace

void Session::handle_connect(Hello hello, Time now) {
  hello_ = std::move(hello);
  state_ = State::kHelloSent;
  last_received_at_ = now;
  frame_requested_ = true;
}

void Session::handle_hello_ack(const HelloAck& hello_ack) {
  if (state_ != State::kHelloSent) {
    error_ = "received a second HelloAck";
    return;
  }
  if (hello_ack.protocol_version != kProtocolVersion) {
    error_ = "the coordinator speaks protocol " + std::to_string(hello_ack.protocol_version) +
             " and this agent protocol " + std::to_string(kProtocolVersion);
    return;
  }
  if (!hello_ack.sends_receipts) {
    error_ = "the coordinator is too old to record this agent's charges; upgrade it first";
    return;
  }
  state_ = State::kHelloAcked;
  hello_ack_ = hello_ack;
  handle_shard_map({hello_ack.shards});
}

void Session::handle_shard_map(ShardMap map) {
  shard_map_ = std::move(map);
  for (const ShardRange& range : shard_map_.shards) epoch_ = std::max(epoch_, range.epoch);
}

bool Session::handle_frame(const CoordinatorFrame& frame, Time now) {
  if (state_ == State::kClosed) return false;
  error_ = frame.error;
  if (frame.hello_ack && error_.empty()) {
    handle_hello_ack(*frame.hello_ack);
  }
  if (!error_.empty() || state_ == State::kHelloSent) return false;
  last_received_at_ = now;
  suspected_ = false;
  handle_acknowledgement(frame.acknowledged_sequence, now);
  fleet_size_ = frame.fleet_size;
  if (frame.shard_map) handle_shard_map(*frame.shard_map);
  return true;
}

void Session::handle_acknowledgement(std::uint64_t sequence, Time now) {
  acknowledged_sequence_ = std::max(acknowledged_sequence_, sequence);
  for (; !unacknowledged_frames_.empty() && unacknowledged_frames_.front().sequence <= sequence;
       unacknowledged_frames_.pop_front()) {
    const SentFrame& sent = unacknowledged_frames_.front();
    unacknowledged_bytes_ -= sent.bytes;
    const Duration sample = std::min(now - sent.sent_at, kSuspectTimeout);
    round_trip_ += round_trip_ == 0s ? sample : (sample - round_trip_) / 8;
  }
}

void Session::begin_frame(AgentFrame& frame) const {
  frame.epoch = epoch_;
  frame.hello = state_ == State::kHelloSent ? std::optional(hello_) : std::nullopt;
  frame.synced = frame.shutting_down = false;
  frame.reports.clear();
  frame.counter_deltas.clear();
}

void Session::record_sent_frame(const AgentFrame& frame, std::size_t bytes, Time now) {
  unacknowledged_frames_.push_back({frame.sequence, now, bytes});
  unacknowledged_bytes_ += bytes;
  last_sent_at_ = now;
  frame_requested_ = false;
}

Time Session::get_ack_wait_start() const {
  return unacknowledged_frames_.empty()
             ? kNever
             : std::max(last_received_at_, unacknowledged_frames_.front().sent_at);
}

Time Session::get_deadline() const {
  if (get_ack_wait_start() != kNever)
    return get_ack_wait_start() + (is_up() ? kSuspectTimeout : kLinkTimeout);
  return is_open() && !frame_requested_ ? last_sent_at_ + kPingInterval : kNever;
}

void Session::tick(Time now) {
  if (get_ack_wait_start() == kNever) {
    frame_requested_ |= is_open() && now >= last_sent_at_ + kPingInterval;
  } else if (now >= get_ack_wait_start() + kLinkTimeout) {
    error_ = "the coordinator does not respond";
  } else if (now >= get_ack_wait_start() + kSuspectTimeout) {
    suspected_ = true;
  }
}

}  // namespace allot::agent
