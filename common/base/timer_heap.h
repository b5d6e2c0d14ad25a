#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include "common/base/units.h"

namespace allot {

// A min-heap of timers, without cancellation: the caller checks that a popped item is still due,
// and pushes it again if its deadline has changed. Not thread-safe.
template <class Item>
class TimerHeap {
 public:
  struct ExpiredTimer {
    Time deadline;
    Item item;
  };

  void push(Time deadline, Item item) {
    heap_.push_back({deadline, std::move(item)});
    std::ranges::push_heap(heap_, std::greater(), &ExpiredTimer::deadline);
  }

  // Pushes `item` only if `deadline` is before `scheduled_at`, which records its earliest timer.
  // The heap therefore does not grow when a deadline is postponed.
  void schedule_timer(Time& scheduled_at, Time deadline, Item item) {
    if (deadline >= scheduled_at) return;
    scheduled_at = deadline;
    push(deadline, std::move(item));
  }

  [[nodiscard]] Time get_next_deadline() const {
    return heap_.empty() ? kNever : heap_.front().deadline;
  }

  std::optional<ExpiredTimer> pop_expired(Time now) {
    if (get_next_deadline() > now) return std::nullopt;
    std::ranges::pop_heap(heap_, std::greater(), &ExpiredTimer::deadline);
    ExpiredTimer expired = std::move(heap_.back());
    heap_.pop_back();
    return expired;
  }

 private:
  std::vector<ExpiredTimer> heap_;
};

}  // namespace allot
