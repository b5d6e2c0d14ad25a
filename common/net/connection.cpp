#include "common/net/connection.h"

#include <spdlog/spdlog.h>

#include "common/process/clock.h"

namespace allot::net {

Connection::Connection(ConnectionSet& set, std::shared_ptr<Transport> transport,
                       std::unique_ptr<Protocol> protocol)
    : set_(set), transport_(std::move(transport)), protocol_(std::move(protocol)) {}

void Connection::start() {
  replies_->on_ready([this] {
    if (!std::exchange(flush_scheduled_, true)) set_.schedule_flush(shared_from_this());
  });
  transport_->handshake([self = shared_from_this()](const std::string& error_message) {
    self->handshake_done_ = self->progressed_ = true;
    if (!error_message.empty()) {
      spdlog::debug("a client's TLS handshake failed: {}", error_message);
      self->close();
    }
    self->advance();
  });
}

void Connection::reject(RejectReason reason) {
  protocol_->reject(reason, *replies_);
  apply_next_action(NextAction::kClose);
}

void Connection::flush_deferred() {
  flush_scheduled_ = false;
  progressed_ = true;
  advance();
}

void Connection::close() {
  if (phase_ == Phase::kClosed) return;
  transport_->close();
  unregister();
}

// Runs the state machine until it blocks. Every event handler calls it last.
void Connection::advance() {
  if (phase_ == Phase::kClosed) return;
  try {
    do {
      serve_requests();
      if (phase_ == Phase::kServing && !protocol_->flush(*replies_))
        apply_next_action(NextAction::kClose);
      write();
    } while (can_serve());
    if (phase_ == Phase::kServing && input_ended_ && !has_request())
      apply_next_action(NextAction::kClose);
    if (phase_ != Phase::kServing && is_output_flushed()) finish_closing();
    read();
    account_memory();
  } catch (const std::exception& error) {
    spdlog::error("closing a connection: {}", error.what());
    close();
  }
}

bool Connection::can_serve() const {
  return phase_ == Phase::kServing && has_request() &&
         replies_->size() + unsent_.size() < kMaxUnsentBytes &&
         replies_->get_deferred_count() < kMaxDeferredReplies;
}

void Connection::serve_requests() {
  if (!can_serve()) return;
  Input input{
      .now = now(), .is_final = set_.is_draining() && !transport_->has_unread(), .buffer = &input_};
  do {
    input.bytes = input_.get_bytes();
    const ConsumeResult result = protocol_->consume(input, *replies_);
    input_.consume(result.consumed_bytes);
    apply_next_action(result.action);
  } while (can_serve());
}

void Connection::apply_next_action(NextAction action) {
  if (phase_ != Phase::kServing) return;
  needs_input_ = action == NextAction::kNeedMore;
  progressed_ |= !needs_input_;
  if (action == NextAction::kClose) phase_ = Phase::kClosing;
  if (action == NextAction::kTransferTransport) phase_ = Phase::kUpgrading;
}

void Connection::read() {
  if (reading_ || input_ended_ || phase_ == Phase::kUpgrading || phase_ == Phase::kClosed) return;
  if (phase_ != Phase::kServing) input_.discard();
  if (has_request()) return;  // Back-pressure.
  reading_ = true;
  transport_->read_some(input_.prepare(),
                        [self = shared_from_this()](std::error_code error, std::size_t count) {
                          self->on_read(error, count);
                        });
}

void Connection::on_read(std::error_code error, std::size_t count) {
  reading_ = needs_input_ = false;
  if (error) close();
  if (count == 0) {
    input_ended_ = needs_input_ = true;
    replies_->record_hang_up(HangUp::kStoppedSending);
  }
  // Only a request's first bytes count as progress, so a slow sender cannot extend its timeout.
  progressed_ |= phase_ == Phase::kServing && input_.empty();
  input_.commit(count);
  advance();
}

void Connection::write() {
  if (writing_ || phase_ == Phase::kClosed) return;
  if (unsent_.empty()) {
    if (replies_->size() == 0) return;
    replies_->take_ready(output_);
    unsent_ = output_;
    if (!unsent_.empty()) unsent_.remove_prefix(transport_->try_write(get_next_chunk()));
    if (unsent_.empty()) return;
  }
  writing_ = true;
  transport_->write_some({get_next_chunk()},
                         [self = shared_from_this()](std::error_code error, std::size_t count) {
                           self->on_written(error, count);
                         });
}

void Connection::on_written(std::error_code error, std::size_t count) {
  writing_ = false;
  progressed_ = true;
  if (error || count == 0) close();
  unsent_.remove_prefix(count);
  advance();
}

bool Connection::is_output_flushed() const {
  return unsent_.empty() && replies_->size() == 0 && replies_->get_deferred_count() == 0;
}

void Connection::finish_closing() {
  if (phase_ == Phase::kUpgrading) {
    unregister();
    protocol_->transfer_transport(std::exchange(transport_, nullptr));
  } else if (input_ended_) {
    close();
  } else if (phase_ == Phase::kClosing) {
    transport_->shutdown_send();
    phase_ = Phase::kLingering;
  }
}

void Connection::unregister() {
  phase_ = Phase::kClosed;
  replies_->on_ready(nullptr);
  replies_->record_hang_up(HangUp::kClosed);
  protocol_->on_closed();
  set_.update_buffered_bytes(std::exchange(accounted_bytes_, 0), 0);
  set_.remove(shared_from_this());
}

void Connection::check_timeouts(Time now) {
  const bool closes_itself =
      phase_ == Phase::kServing &&
      protocol_->check_timeouts({now, set_.get_timeouts().request, set_.is_draining()}, *replies_);
  if (std::exchange(progressed_, false)) {
    last_progress_at_ = now;
    if (accounted_bytes_ > 0) trim_buffers();
  } else if (now - last_progress_at_ >= get_timeout()) {
    handle_timeout();
  } else {
    trim_buffers();
    if (set_.is_draining() && !closes_itself) close_gracefully();
  }
  account_memory();
}

Duration Connection::get_timeout() const {
  const Timeouts& timeouts = set_.get_timeouts();
  if (writing_) return timeouts.write;
  if (phase_ == Phase::kLingering) return timeouts.linger;
  return !handshake_done_ || has_partial_request() ? timeouts.request : timeouts.idle;
}

bool Connection::has_partial_request() const {
  return phase_ == Phase::kServing && needs_input_ && !writing_;
}

void Connection::handle_timeout() {
  if (!has_partial_request()) {
    close();
    return;
  }
  reject(RejectReason::kRequestTimeout);
  advance();
}

// Called when the server is stopping and the connection has been idle for one check interval.
void Connection::close_gracefully() {
  if (transport_->has_unread()) return;
  if (!handshake_done_ || (phase_ == Phase::kLingering && !transport_->has_unacknowledged())) {
    close();
  } else if (phase_ == Phase::kServing && input_.empty() && !needs_input_) {
    apply_next_action(NextAction::kClose);
    advance();
  }
}

std::size_t Connection::get_accountable_bytes() const {
  const std::size_t memory_usage = input_.capacity() + output_.capacity() +
                                   replies_->get_memory_usage() + protocol_->get_memory_usage();
  return memory_usage > kSmallConnectionBytes ? memory_usage : 0;
}

void Connection::account_memory() {
  if (phase_ == Phase::kClosed || get_accountable_bytes() == accounted_bytes_) return;
  if (!set_.has_memory_capacity(accounted_bytes_, get_accountable_bytes())) trim_buffers();
  const bool has_capacity = set_.has_memory_capacity(accounted_bytes_, get_accountable_bytes());
  set_.update_buffered_bytes(std::exchange(accounted_bytes_, get_accountable_bytes()),
                             get_accountable_bytes());
  if (has_capacity) return;
  if (!has_partial_request()) {
    close();
    return;
  }
  // The buffer is in use until the read completes, so the rejection gets one write and no linger.
  reject(RejectReason::kOutOfMemory);
  write();
  close();
}

void Connection::trim_buffers() {
  replies_->trim_buffers();
  if (unsent_.empty()) std::string().swap(output_);
}

ConnectionSet::ConnectionSet(Loop& loop, std::shared_ptr<ListenerState> state)
    : loop_(loop), state_(std::move(state)), timeout_timer_(loop, [this] { check_timeouts(); }) {}

void ConnectionSet::add(UniqueFd socket, PeerInfo peer, bool over_limit) {
  std::shared_ptr<Connection> connection;
  try {
    if (!closed_) {
      auto transport = Transport::create(loop_, std::move(socket), state_->options.tls.get());
      connection = std::make_shared<Connection>(*this, std::move(transport),
                                                state_->make_protocol(std::move(peer)));
    }
  } catch (const std::exception& error) {
    spdlog::warn("cannot serve a connection: {}", error.what());
  }
  if (!connection) {
    --state_->connection_count;
    return;
  }
  connections_.insert(connection);
  if (over_limit) connection->reject(RejectReason::kTooManyConnections);
  connection->start();
  if (timeout_timer_.get_deadline() == kNever) schedule_timeout_check();
}

void ConnectionSet::drain() {
  draining_ = true;
  schedule_timeout_check();
}

void ConnectionSet::close_all() noexcept {
  closed_ = true;
  for (const auto& connection : std::exchange(connections_, {})) connection->close();
}

void ConnectionSet::schedule_flush(std::shared_ptr<Connection> connection) {
  flush_queue_.push_back(std::move(connection));
  if (flush_queue_.size() > 1) return;
  loop_.post([weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->flush_scheduled();
  });
}

void ConnectionSet::flush_scheduled() {
  flush_batch_.swap(flush_queue_);
  for (const auto& connection : flush_batch_) connection->flush_deferred();
  flush_batch_.clear();
}

bool ConnectionSet::has_memory_capacity(std::size_t old_bytes, std::size_t new_bytes) const {
  return new_bytes <= old_bytes ||
         state_->buffered_bytes + (new_bytes - old_bytes) <= state_->options.max_buffered_bytes;
}

void ConnectionSet::update_buffered_bytes(std::size_t old_bytes, std::size_t new_bytes) {
  state_->buffered_bytes += new_bytes - old_bytes;  // Unsigned wraparound subtracts.
}

void ConnectionSet::remove(const std::shared_ptr<Connection>& connection) {
  connections_.erase(connection);
  --state_->connection_count;
}

void ConnectionSet::check_timeouts() {
  const Time time = now();
  // Iterates over a copy, because a closing connection erases itself from `connections_`.
  for (const auto& connection : ConnectionList(connections_.begin(), connections_.end())) {
    connection->check_timeouts(time);
  }
  schedule_timeout_check();
}

void ConnectionSet::schedule_timeout_check() {
  if (!connections_.empty())
    timeout_timer_.set_deadline(now() +
                                (draining_ ? kDrainCheckInterval : get_timeouts().check_interval));
}

}  // namespace allot::net
