#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <mutex>
#include <thread>
#include <vector>

#include "agent/core/agent.h"

namespace allot::agent::runtime {

// A lock for critical sections of nanoseconds. unlock() is a plain store, where a mutex needs a
// second atomic exchange. After kMaxSpinCount spins the holder has been preempted, so the waiter
// sleeps.
class alignas(64) SpinLock {
 public:
  void lock() {
    while (locked_.exchange(true)) wait_until_unlocked();
  }
  void unlock() { locked_.store(false, std::memory_order_release); }
  void wait_until_unlocked() const {
    if (locked_) spin_until_unlocked();
  }

 private:
  static constexpr int kMaxSpinCount = 10'000;

  [[gnu::cold]] void spin_until_unlocked() const {
    for (int spin_count = 0; locked_;) {
      if (++spin_count > kMaxSpinCount) std::this_thread::sleep_for(std::chrono::microseconds(1));
    }
  }

  std::atomic<bool> locked_ = false;
};

// A reader-writer lock in which each reader has its own SpinLock, so readers write no shared cache
// line. A writer sets `writer_active_` and waits for every reader lock to be released. Each side
// writes its flag before it reads the other's, so at least one sees the other. With a
// `reader_count` of 0 it locks nothing, for a single-threaded agent.
class BigReaderLock {
 public:
  explicit BigReaderLock(std::size_t reader_count) : reader_locks_(reader_count) {
    for (const SpinLock& reader_lock : reader_locks_) add_reader_lock(reader_lock);
  }

  [[nodiscard]] bool has_reader_locks() const { return !reader_locks_.empty(); }

  // Registers a lock that a reader takes anyway as a reader lock. Requires the write lock.
  void add_reader_lock(const SpinLock& reader_lock) {
    if (std::ranges::count(registered_locks_, &reader_lock) == 0)
      registered_locks_.push_back(&reader_lock);
  }

  [[nodiscard]] std::unique_lock<SpinLock> acquire_read_lock(std::size_t reader_index) {
    return has_reader_locks() ? acquire_read_lock(reader_locks_[reader_index])
                              : std::unique_lock<SpinLock>();
  }
  [[nodiscard]] std::unique_lock<SpinLock> acquire_read_lock(SpinLock& reader_lock) {
    reader_lock.lock();
    if (writer_active_) wait_for_writer(reader_lock);
    return {reader_lock, std::adopt_lock};
  }
  void lock() {
    if (!has_reader_locks()) return;
    writer_mutex_.lock();
    writer_active_ = true;
    for (const SpinLock* reader_lock : registered_locks_) reader_lock->wait_until_unlocked();
  }
  void unlock() {
    if (!has_reader_locks()) return;
    writer_active_.store(false, std::memory_order_release);
    writer_mutex_.unlock();
  }

 private:
  [[gnu::cold]] void wait_for_writer(SpinLock& reader_lock) {
    reader_lock.unlock();
    const std::scoped_lock writer_lock(writer_mutex_);
    reader_lock.lock();
  }

  std::vector<SpinLock> reader_locks_;
  std::vector<const SpinLock*> registered_locks_;
  std::atomic<bool> writer_active_ = false;
  std::mutex writer_mutex_;
};

class StripeSpinLocks final : public StripeLocks {
 public:
  void lock(std::uint64_t stripes) override {
    for (; stripes != 0; stripes &= stripes - 1) get_lowest_stripe(stripes).lock();
  }
  void unlock(std::uint64_t stripes) override {
    for (; stripes != 0; stripes &= stripes - 1) get_lowest_stripe(stripes).unlock();
  }

  SpinLock& operator[](std::size_t stripe) { return stripes_[stripe]; }

 private:
  SpinLock& get_lowest_stripe(std::uint64_t stripes) { return stripes_[std::countr_zero(stripes)]; }

  std::array<SpinLock, kStripeCount> stripes_;
};

}  // namespace allot::agent::runtime
