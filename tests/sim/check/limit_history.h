#pragma once

#include <chrono>
#include <cstdint>
#include <vector>

// The checker's model of a budget and its admitted checks. This directory includes no product code,
// so it cannot share a bug with the product.
namespace allot::check {

// Since an origin that the caller chooses.
using Micros = std::chrono::microseconds;

enum class LimitKind : std::uint8_t {
  kTokenBucket,
  kFixedWindow,
  kSlidingWindow,
  kSlidingLog,
  kConcurrency
};

// A limit that is in force during [from, until).
struct LimitInterval {
  Micros from = Micros::min();
  Micros until = Micros::max();
  double limit = 0;
  double burst = 0;
  double added_tokens = 0;  // Tokens that a raise or a reset added at `from`.
};

struct LimitHistory {
  LimitKind kind = LimitKind::kTokenBucket;
  Micros period{1'000'000};
  Micros phase{};  // Windows begin where time + `phase` is a multiple of `period`.
  // Intervals overlap until the leases granted under the old limit expire. The higher limit
  // applies.
  std::vector<LimitInterval> intervals;

  [[nodiscard]] double get_max_limit(Micros from, Micros until) const;
  [[nodiscard]] double get_max_burst(Micros at) const;
  [[nodiscard]] std::int64_t get_window_index(Micros time) const { return (time + phase) / period; }
};

// A check may count at any time from `arrived_at` to `decided_at`, whichever minimizes the excess.
struct Admission {
  Micros arrived_at{};
  Micros decided_at{};
  double cost = 0;       // Less any refund.
  Micros released_at{};  // Concurrency only.
};

// Returns the maximum number of tokens by which any interval provably exceeds `history`.
double compute_excess(const LimitHistory& history, std::vector<Admission> admissions);

// The same for a sliding window whose phase is unknown: the minimum excess over all phases. The
// phase may change wherever no admission counts any more.
double compute_unaligned_excess(LimitHistory history, std::vector<Admission> admissions);

}  // namespace allot::check
