#include "tests/sim/check/limit_history.h"

#include <algorithm>

namespace allot::check {

double LimitHistory::get_max_limit(Micros from, Micros until) const {
  double max = 0;
  for (const LimitInterval& each : intervals) {
    if (each.from <= until && from < each.until) max = std::max(max, each.limit);
  }
  return max;
}

double LimitHistory::get_max_burst(Micros at) const {
  double max = 0;
  for (const LimitInterval& each : intervals) {
    if (each.from <= at && at < each.until) max = std::max(max, each.burst);
  }
  return max;
}

}  // namespace allot::check
