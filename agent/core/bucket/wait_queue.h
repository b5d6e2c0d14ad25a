#pragma once

#include <map>

#include "common/base/units.h"

namespace allot::agent {

// The checks that wait for one bucket's tokens, in arrival order. A check with `min_remaining` has
// low priority, and blocks only other low-priority checks. Not thread-safe.
class WaitQueue {
 public:
  struct Waiter {
    std::uint64_t arrival_sequence = 0;
    Tokens cost;
    bool has_low_priority = false;
  };

  [[nodiscard]] bool empty() const { return normal_priority_.empty() && low_priority_.empty(); }
  // The total cost of the normal-priority waiters.
  [[nodiscard]] double get_normal_cost() const { return normal_cost_; }
  [[nodiscard]] bool has_waiter_before(std::uint64_t arrival_sequence, bool low_priority) const {
    const WaiterMap& waiters = low_priority ? low_priority_ : normal_priority_;
    return !waiters.empty() && waiters.begin()->first < arrival_sequence;
  }
  // `waiter` must be in the queue.
  [[nodiscard]] bool is_head(const Waiter& waiter) const {
    return !has_waiter_before(waiter.arrival_sequence, waiter.has_low_priority);
  }
  // Calls `visit` with the check index of the first waiter of each priority.
  void for_each_head(auto visit) const {
    for (const WaiterMap* waiters : {&normal_priority_, &low_priority_}) {
      if (!waiters->empty()) visit(waiters->begin()->second);
    }
  }

  void insert(const Waiter& waiter, std::uint32_t check_index) {
    (waiter.has_low_priority ? low_priority_ : normal_priority_)[waiter.arrival_sequence] =
        check_index;
    if (!waiter.has_low_priority) normal_cost_ += waiter.cost.to_double();
  }
  void erase(const Waiter& waiter) {
    (waiter.has_low_priority ? low_priority_ : normal_priority_).erase(waiter.arrival_sequence);
    if (!waiter.has_low_priority) normal_cost_ -= waiter.cost.to_double();
  }

 private:
  // From arrival sequence to check index.
  using WaiterMap = std::map<std::uint64_t, std::uint32_t>;

  WaiterMap normal_priority_;
  WaiterMap low_priority_;
  double normal_cost_ = 0;
};

}  // namespace allot::agent
