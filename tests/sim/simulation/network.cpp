#include "tests/sim/simulation/network.h"

#include "common/net/limits.h"

namespace allot::sim {

void Channel::send(EventQueue::Action delivery) {
  if (dropped_) return;
  Time due_at =
      events_.get_time() + config_.delay + random_.next_in_range(Duration(), config_.jitter);
  if (random_.next_bool(config_.late_probability)) due_at += std::chrono::milliseconds(200);
  queue_.emplace_back(due_at, std::move(delivery));
  if (queue_.size() == 1)
    events_.schedule_at(due_at, [self = shared_from_this()] { self->deliver_messages(); });
}

void Channel::deliver_messages() {
  while (!queue_.empty()) {
    const Time due_at = std::max({queue_.front().first, config_.blocked_until, blocked_until_});
    if (due_at > events_.get_time())
      return events_.schedule_at(due_at, [self = shared_from_this()] { self->deliver_messages(); });
    // It stays queued while it runs, so that a send from inside it starts no second delivery.
    EventQueue::Action delivery = std::move(queue_.front().second);
    delivery();
    if (!queue_.empty()) queue_.pop_front();
  }
}

void Channel::drop_connection() {
  dropped_ = true;
  queue_.clear();
}

void SimSocket::send_action(std::move_only_function<void(SimSocket&)> action) {
  output_->send([weak_peer = peer, sent = std::move(action)]() mutable {
    const std::shared_ptr<SimSocket> receiver = weak_peer.lock();
    if (!receiver) return;
    receiver->process_.run_action([receiver, received = std::move(sent)]() mutable {
      if (!receiver->ended_) received(*receiver);
    });
  });
}

void SimSocket::send_message(std::string message) {
  if (closing_) return;
  intercept_message(message);
  send_action(
      [bytes = std::move(message)](SimSocket& receiver) { receiver.callbacks.on_message(bytes); });
}

void SimSocket::handle_open() {
  open_ = true;
  if (callbacks.on_open) callbacks.on_open();
}

void SimSocket::close_gracefully() {
  if (std::exchange(closing_, true)) return;
  send_action(&SimSocket::handle_close);
  schedule_close(net::kStepTimeout);
}

void SimSocket::detach() {
  ended_ = true;
  if (!std::exchange(closing_, true)) send_action(&SimSocket::handle_close);
}

void SimSocket::schedule_close(Duration delay) {
  process_.schedule_action(delay, [self = shared_from_this()] {
    if (!self->ended_) self->handle_close();
  });
}

void SimSocket::handle_close() {
  detach();
  if (callbacks.on_close) callbacks.on_close("closed");
}

}  // namespace allot::sim
