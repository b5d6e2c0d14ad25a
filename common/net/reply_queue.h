#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/net/loop.h"

namespace allot::net {

class ReplySlot;

// The known state of a client's disconnection. kStoppedSending does not exclude a full close.
enum class HangUp : std::uint8_t { kNone, kStoppedSending, kClosed };

// One connection's replies, in request order. It does no I/O. Owned by a shared_ptr and used on one
// thread. Buffers are reused, so it does not allocate in the steady state.
class ReplyQueue : public std::enable_shared_from_this<ReplyQueue> {
 public:
  // Called by protocols. `write(std::string&)` appends to the string, and must not call the queue.
  template <class Write>
  void append(Write write) {
    write_to(get_deferred_count() == 0 ? ready_ : get_entry(end_ - 1).following_bytes, write);
  }
  // Reserves a slot for a reply. Later replies are not sent until that slot is completed.
  [[nodiscard]] ReplySlot defer();
  // Schedules a call of Protocol::flush(). Repeated requests are coalesced.
  void request_flush() {
    if (on_ready_) on_ready_();
  }

  // Called by the connection. `task` runs when a deferred reply has made more bytes ready.
  void on_ready(Task task) { on_ready_ = std::move(task); }
  // Replaces `bytes` with what is ready to send, and reuses its memory.
  void take_ready(std::string& bytes);
  void record_hang_up(HangUp hang_up);
  // Frees the buffers, if they are empty.
  void trim_buffers();

  // Returns the number of buffered bytes, ready or not.
  [[nodiscard]] std::size_t size() const { return size_; }
  // Returns the number of slots from the oldest incomplete one to the newest.
  [[nodiscard]] std::size_t get_deferred_count() const { return end_ - begin_; }
  // Approximate, in bytes.
  [[nodiscard]] std::size_t get_memory_usage() const;

 private:
  friend class ReplySlot;

  struct Entry {
    bool complete = false;
    std::string reply;
    std::string following_bytes;
    HangUp hang_up_trigger = HangUp::kNone;
    Task on_hang_up;
  };

  template <class Write>
  void write_to(std::string& bytes, Write& write) {
    const std::size_t before = bytes.size();
    write(bytes);
    size_ += bytes.size() - before;
  }
  Entry& get_entry(std::uint64_t index) { return ring_[index & (ring_.size() - 1)]; }
  std::string& get_buffer(std::uint64_t index) {
    return index == begin_ ? ready_ : get_entry(index).reply;
  }
  void complete(std::uint64_t index);
  void move_to_ready(std::string& bytes);
  void grow_ring();

  std::string ready_;
  std::vector<Entry> ring_;  // Its size is a power of two.
  std::uint64_t begin_ = 0;
  std::uint64_t end_ = 0;
  std::size_t size_ = 0;
  HangUp hang_up_ = HangUp::kNone;
  Task on_ready_;
};

// The reserved position of a deferred reply. It may outlive its connection and its loop. Any thread
// may move it; all other calls are made on the connection's loop, or while that is not running.
class ReplySlot {
 public:
  ReplySlot() = default;

  // True until it is completed or moved from. Until then, later replies wait.
  explicit operator bool() const { return replies_ != nullptr; }
  // True if the client has closed or half-closed; TCP does not distinguish them.
  [[nodiscard]] bool has_hung_up() const {
    return !replies_ || replies_->hang_up_ != HangUp::kNone;
  }
  // Runs `task` once, if the hang-up state reaches `hang_up` before the slot is completed. `task`
  // may complete the slot. A later call replaces it.
  void on_hang_up(HangUp hang_up, Task task);

  // `write` is as for ReplyQueue::append. Only the first call has any effect.
  template <class Write>
  void complete(Write write) {
    const std::shared_ptr<ReplyQueue> replies = std::move(replies_);
    if (!replies) return;
    replies->write_to(replies->get_buffer(index_), write);
    replies->complete(index_);
  }

  ReplySlot(ReplySlot&&) noexcept = default;
  ReplySlot& operator=(ReplySlot&&) noexcept = default;

 private:
  friend class ReplyQueue;
  ReplySlot(std::shared_ptr<ReplyQueue> replies, std::uint64_t index)
      : replies_(std::move(replies)), index_(index) {}

  std::shared_ptr<ReplyQueue> replies_;
  std::uint64_t index_ = 0;
};

}  // namespace allot::net
