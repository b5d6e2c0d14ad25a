#pragma once

#include <cmath>
#include <functional>
#include <map>
#include <random>

#include "tests/sim/simulation/trace_hash.h"

namespace allot::sim {

// Portable: unlike the distributions of <random>, a seed gives the same numbers everywhere.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t next_bits() { return engine_(); }
  double next_double() { return static_cast<double>(next_bits() >> 11U) * 0x1p-53; }
  bool next_bool(double probability) { return next_double() < probability; }
  std::int64_t next_in_range(std::int64_t min, std::int64_t max) {
    return min + static_cast<std::int64_t>(next_bits() % (max - min + 1));
  }
  Duration next_in_range(Duration min, Duration max) {
    return Duration(next_in_range(min.count(), max.count()));
  }
  double next_exponential() { return -std::log(1 - next_double()); }
  double next_normal() {
    const double radius = std::sqrt(2 * next_exponential());
    return radius * std::cos(2 * std::numbers::pi * next_double());
  }

 private:
  std::mt19937_64 engine_;
};

// The scheduler, on the reference clock. Events with equal times run in insertion order.
class EventQueue {
 public:
  using Action = std::move_only_function<void()>;
  static constexpr Time kStartTime{std::chrono::hours(24)};

  [[nodiscard]] Time get_time() const { return now_; }
  void schedule_at(Time time, Action action) {
    queue_.emplace(std::max(time, now_), std::move(action));
  }
  void schedule_after(Duration delay, Action action) {
    schedule_at(now_ + delay, std::move(action));
  }

  void run_until(Time time) {
    while (!queue_.empty() && queue_.begin()->first <= time) {
      auto event = queue_.extract(queue_.begin());
      now_ = event.key();
      event.mapped()();
    }
    now_ = std::max(now_, time);
  }

  void record_trace(const auto& event) {
    if (trace_hash != nullptr) trace_hash->add(now_, event);
  }

  TraceHash* trace_hash = nullptr;

 private:
  Time now_ = kStartTime;
  std::multimap<Time, Action> queue_;
};

}  // namespace allot::sim
