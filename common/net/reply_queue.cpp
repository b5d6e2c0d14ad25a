#include "common/net/reply_queue.h"

#include <algorithm>

#include "common/net/limits.h"

namespace allot::net {

ReplySlot ReplyQueue::defer() {
  if (get_deferred_count() == ring_.size()) grow_ring();
  get_entry(end_).complete = false;
  return {shared_from_this(), end_++};
}

void ReplySlot::on_hang_up(HangUp hang_up, Task task) {
  if (!replies_) return;
  replies_->get_entry(index_).hang_up_trigger = hang_up;
  replies_->get_entry(index_).on_hang_up = std::move(task);
}

void ReplyQueue::record_hang_up(HangUp hang_up) {
  hang_up_ = std::max(hang_up_, hang_up);
  for (std::uint64_t index = begin_; index != end_; ++index) {
    Entry& entry = get_entry(index);
    if (entry.on_hang_up && entry.hang_up_trigger <= hang_up)
      std::exchange(entry.on_hang_up, nullptr)();
  }
}

void ReplyQueue::take_ready(std::string& bytes) {
  bytes.clear();
  bytes.swap(ready_);
  size_ -= bytes.size();
}

void ReplyQueue::trim_buffers() {
  if (size_ > 0 || get_deferred_count() > 0) return;
  std::string().swap(ready_);
  std::vector<Entry>().swap(ring_);
}

std::size_t ReplyQueue::get_memory_usage() const {
  return ready_.capacity() + (size_ - ready_.size()) + (ring_.size() * sizeof(Entry));
}

void ReplyQueue::complete(std::uint64_t index) {
  get_entry(index).complete = true;
  get_entry(index).on_hang_up = nullptr;
  if (index != begin_) return;
  for (; begin_ != end_ && get_entry(begin_).complete; ++begin_) {
    move_to_ready(get_entry(begin_).reply);
    move_to_ready(get_entry(begin_).following_bytes);
  }
  request_flush();
}

void ReplyQueue::move_to_ready(std::string& bytes) {
  ready_ += bytes;
  bytes.clear();
  // Otherwise every entry of the ring could retain a large buffer.
  if (bytes.capacity() * ring_.size() > kSmallConnectionBytes * 2) bytes.shrink_to_fit();
}

void ReplyQueue::grow_ring() {
  std::vector<Entry> larger(std::max<std::size_t>(1, ring_.size() * 2));
  for (std::uint64_t index = begin_; index != end_; ++index) {
    larger[index & (larger.size() - 1)] = std::move(get_entry(index));
  }
  ring_ = std::move(larger);
}

}  // namespace allot::net
