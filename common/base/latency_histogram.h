#pragma once

#include <algorithm>
#include <array>

#include "common/base/units.h"

namespace allot {

// A histogram of durations. Not thread-safe.
struct LatencyHistogram {
  static constexpr auto kUpperBounds = std::to_array<double>(
      {0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5});

  void record(Duration duration) {
    ++counts[std::ranges::lower_bound(kUpperBounds, to_seconds(duration)) - kUpperBounds.begin()];
    total += duration;
  }

  // counts[i] covers (kUpperBounds[i - 1], kUpperBounds[i]] seconds. The last is unbounded.
  std::array<std::uint64_t, kUpperBounds.size() + 1> counts{};
  Duration total{};
};

}  // namespace allot
