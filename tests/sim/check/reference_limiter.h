#pragma once

#include <map>

#include "tests/sim/check/limit_history.h"

namespace allot::check {

// An exact central limiter. With `fraction` below 1, one agent's part of a static split.
class ReferenceLimiter {
 public:
  explicit ReferenceLimiter(const LimitHistory& history, double fraction = 1)
      : history_(&history), fraction_(fraction) {}

  // `time` must not decrease between calls. `hold_duration` is for concurrency.
  bool try_admit(Micros time, double cost, Micros hold_duration = {});

 private:
  // Advances to `time`, and returns the spent tokens that still count.
  double advance_usage(Micros time, double limit, double burst);

  const LimitHistory* history_;
  double fraction_;
  Micros updated_at_ = Micros::min();
  double spent_ = 0;
  double previous_spent_ = 0;
  std::multimap<Micros, double> expirations_;
};

}  // namespace allot::check
