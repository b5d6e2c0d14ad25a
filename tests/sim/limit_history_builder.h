#pragma once

#include "common/budget/budget.h"
#include "tests/sim/check/limit_history.h"
#include "tests/sim/simulation/simulation.h"

// Describes budgets to the checker.
namespace allot::sim {

inline check::LimitInterval to_limit_interval(const Budget& budget) {
  const Tokens burst = budget.kind == Kind::kTokenBucket ? budget.burst : budget.limit;
  return {.limit = budget.limit.to_double(), .burst = burst.to_double()};
}

inline check::LimitHistory to_limit_history(const Budget& budget, const Simulation& simulation) {
  static_assert(static_cast<int>(check::LimitKind::kConcurrency) ==
                static_cast<int>(Kind::kConcurrency));
  return {
      .kind = static_cast<check::LimitKind>(budget.kind),
      .period = budget.period.length,
      .phase = budget.kind == Kind::kFixedWindow ? simulation.coordinator.wall_offset : Duration(),
      .intervals = {to_limit_interval(budget)}};
}

// The limit of `to` applies from `from`. A token bucket may admit its burst increase at once.
inline void add_limit_interval(check::LimitHistory& history, const Budget& to, Time from) {
  check::LimitInterval interval = to_limit_interval(to);
  interval.from = from.time_since_epoch();
  double min_burst = interval.burst;
  for (const check::LimitInterval& old : history.intervals) {
    if (old.until > interval.from) min_burst = std::min(min_burst, old.burst);
  }
  if (to.kind == Kind::kTokenBucket) interval.added_tokens = interval.burst - min_burst;
  history.intervals.push_back(interval);
}

// Ends every interval before `index` no later than `until`.
inline void end_limit_intervals(check::LimitHistory& history, std::size_t index, Time until) {
  for (std::size_t n = 0; n < index; ++n) {
    history.intervals[n].until = std::min(history.intervals[n].until, until.time_since_epoch());
  }
}

}  // namespace allot::sim
