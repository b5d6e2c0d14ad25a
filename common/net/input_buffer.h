#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <span>
#include <string_view>

#include "common/net/limits.h"

namespace allot::net {

// Received bytes that are not yet consumed. Only prepare() moves them, so the other methods may be
// called while a read is in flight. Not thread-safe.
class InputBuffer {
 public:
  [[nodiscard]] std::string_view get_bytes() const { return {data_ + begin_, end_ - begin_}; }
  [[nodiscard]] bool empty() const { return begin_ == end_; }
  [[nodiscard]] std::size_t capacity() const { return capacity_; }

  void consume(std::size_t count) { begin_ += count; }
  void discard() { begin_ = end_; }
  void commit(std::size_t count) { end_ += count; }

  // Keeps the bytes at their address for the lifetime of the result. No read may be in flight.
  std::shared_ptr<const void> share() {
    if (!shared_) shared_ = std::move(storage_);
    return shared_;
  }

  // Returns the buffer for the next read.
  std::span<char> prepare() {
    const std::string_view unconsumed = get_bytes();
    const std::size_t desired_capacity =
        shared_ ? unconsumed.size() + kInitialInputBytes : get_desired_capacity();
    if (shared_) resize(desired_capacity);
    if (unconsumed.data() != data_) std::ranges::copy(unconsumed, data_);
    shared_.reset();
    begin_ = 0;
    end_ = unconsumed.size();
    if (desired_capacity != capacity_) resize(desired_capacity);
    return {data_ + end_, std::min(capacity_ - end_, kMaxReadBytes)};
  }

 private:
  [[nodiscard]] std::size_t get_desired_capacity() const {
    const std::size_t unconsumed = end_ - begin_;
    const bool batch_did_not_fit = end_ == capacity() && capacity() < kMaxIdleInputBytes;
    if (unconsumed == capacity() || batch_did_not_fit)
      return std::max(kInitialInputBytes, 2 * capacity());
    return unconsumed < kMaxIdleInputBytes ? std::min(capacity(), kMaxIdleInputBytes) : capacity();
  }

  // realloc remaps a large block without touching its pages, which would block the loop.
  void resize(std::size_t capacity) {
    storage_.reset(static_cast<char*>(std::realloc(storage_.release(), capacity)));
    if (!storage_) throw std::bad_alloc();
    data_ = storage_.get();
    capacity_ = capacity;
  }

  std::unique_ptr<char, decltype(&std::free)> storage_{nullptr, &std::free};
  std::shared_ptr<const void> shared_;  // Owns the storage from share() to the next prepare().
  char* data_ = nullptr;
  std::size_t capacity_ = 0;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
};

}  // namespace allot::net
