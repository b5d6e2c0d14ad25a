#include "coordinator/core/lease/allocation.h"

#include <algorithm>
#include <cmath>

#include "common/wire/protocol_constants.h"
#include "coordinator/core/catalog/catalog.h"

namespace allot::coordinator {
namespace {

using namespace std::chrono_literals;

constexpr double kReportIntervalSeconds = to_seconds(kReportInterval);
// The pool retains this fraction of the rate, to serve new agents without a recall.
constexpr double kPoolRateFraction = 0.02;
// Without contention, a lease gets this multiple of its demand, so variance seldom empties it.
constexpr double kRateHeadroom = 1.25;
// This many typical costs cover nearly all of a heavy-tailed cost distribution.
constexpr double kTargetCostMultiple = 24;

double get_demand_fraction(const AllocationInput& input) {
  return input.demand / input.total_demand;
}

double get_fair_rate(const Limit& limit, const AllocationInput& input) {
  return get_demand_fraction(input) * get_refill_rate(limit);
}

// Returns an upper estimate of how far one report interval's spending deviates from its mean.
double compute_demand_margin(const AllocationInput& input) {
  return 3 * std::sqrt(input.demand * input.typical_cost * kReportIntervalSeconds) +
         3 * input.typical_cost;
}

// Leases hold half of `fleet_tokens`, or more if one agent has nearly all the demand. They shrink
// as the bucket drains, so few tokens are stranded when it is empty.
double compute_max_tokens(const AllocationInput& input) {
  return input.fleet_tokens *
         (get_demand_fraction(input) + 1 / input.hot_agent_count +
          1.5 * get_demand_fraction(input) * get_demand_fraction(input)) /
         4;
}

// Unfilled capacity is proportional to `rate`, so that leases and pool fill like a single bucket.
double compute_unfilled_capacity(const Limit& limit, const AllocationInput& input, double rate) {
  return 0.9 * rate / get_refill_rate(limit) * (limit.capacity.to_double() - input.fleet_tokens);
}

double compute_target_rate(const Limit& limit, const AllocationInput& input) {
  // A rate is useless without capacity to refill, or if one check's cost takes seconds to accrue.
  if (!get_traits(limit.kind).has_refill_rate || get_refill_rate(limit) == 0) return 0;
  if (get_demand_fraction(input) * limit.capacity.to_double() < 2 * input.typical_cost) return 0;
  double rate =
      std::min(kRateHeadroom * input.demand,
               get_demand_fraction(input) * (1 - kPoolRateFraction) * get_refill_rate(limit));
  // A lease with little unfilled capacity would overflow whenever traffic pauses. It gets a rate
  // below its demand, which creates unfilled capacity, and its tokens cover the difference.
  const double deficit =
      std::min(compute_demand_margin(input) - compute_unfilled_capacity(limit, input, rate),
               compute_max_tokens(input) / 2);
  if (deficit > 0 && !input.contended)
    rate = std::min(rate, input.demand - deficit / kReportIntervalSeconds);
  const double min_rate = get_refill_rate(limit) / kFullRate.to_double();
  return rate >= std::max(input.typical_cost, 8 * min_rate) ? rate : 0;
}

double compute_uncontended_tokens(const Limit& limit, const AllocationInput& input, double rate) {
  const double shortfall = std::max(0.0, input.demand - rate) * 2 * kReportIntervalSeconds;
  // Leased tokens of a persistent bucket make `remaining` imprecise, and refill slowly if lost.
  const double max_prefetch = requires_persistence(limit)
                                  ? get_demand_fraction(input) * limit.capacity.to_double() / 16
                                  : kMaxTokens.to_double();
  const double tokens =
      std::min(kTargetCostMultiple * input.typical_cost +
                   std::min(shortfall + compute_demand_margin(input), max_prefetch),
               compute_max_tokens(input));
  return tokens < input.typical_cost ? 0 : tokens;
}

// Returns the target token count under contention. If `rate` is 0, the target is at least
// `input.typical_cost` once the agent's fraction of the refill has accrued half of that cost.
double compute_contended_tokens(const Limit& limit, const AllocationInput& input, double rate) {
  const double pool_fraction_tokens = get_demand_fraction(input) * input.pool_tokens;
  if (get_traits(limit.kind).uses_permits)
    return input.unspent_tokens + std::ceil(pool_fraction_tokens);
  if (rate > 0)
    return std::min(input.unspent_tokens, input.typical_cost + rate * kReportIntervalSeconds / 4) +
           1.5 * pool_fraction_tokens;
  const double accrued = get_fair_rate(limit, input) * to_seconds(input.time_since_grant);
  const bool due =
      2 * accrued >= input.typical_cost ||
      input.pool_tokens >= std::min(2 * input.typical_cost, limit.capacity.to_double());
  return std::max(input.unspent_tokens + pool_fraction_tokens / 4 +
                      0.9 * std::min(accrued, get_fair_rate(limit, input) * kReportIntervalSeconds),
                  due ? std::ceil(input.typical_cost) : 0);
}

Duration compute_base_interval(const Limit& limit, const AllocationInput& input, double rate) {
  if (input.contended && get_traits(limit.kind).uses_permits) return kReportInterval / 4;
  if (input.contended && rate == 0) {
    // The agent gets tokens only through grants, so it must request before the pool overflows.
    const double batch =
        std::max(input.typical_cost, get_demand_fraction(input) * limit.capacity.to_double() / 8);
    Duration interval = clamp_to_duration(batch / (get_fair_rate(limit, input)) / 2);
    // A tiny bucket overflows once it holds one typical cost, so the next agent requests then.
    if (batch == input.typical_cost && interval < kReportInterval && input.refill_delay > 0s)
      interval = std::max(interval - input.time_since_grant, input.refill_delay);
    return std::clamp<Duration>(interval, 2ms, kReportInterval);
  }
  if (input.contended) return kReportInterval;

  // An interval with almost no checks gives no usable demand estimate.
  return std::clamp(clamp_to_duration(4 * input.typical_cost / input.demand), kReportInterval,
                    4 * kReportInterval);
}

Duration compute_report_interval(const Limit& limit, const AllocationInput& input, double rate) {
  constexpr Duration kMinInterval = kReportInterval / 16;
  Duration interval = compute_base_interval(limit, input, rate);
  // A recent estimate is inaccurate, and the other agents may not have reported yet.
  const Duration check_interval = clamp_to_duration(input.typical_cost / input.demand);
  if (rate > 0)
    interval = std::min(interval, std::max({kMinInterval, input.demand_age, 2 * check_interval}));
  // Capacity refills in the pool only after it is reported as spent. If the pool has almost no
  // unfilled capacity while the fleet needs the full rate, refill is lost to overflow.
  const bool overflowing = input.total_demand >= get_refill_rate(limit) &&
                           get_traits(limit.kind).has_refill_rate && !input.contended &&
                           rate < 0.9 * get_demand_fraction(input) * get_refill_rate(limit) &&
                           compute_demand_margin(input) >
                               compute_unfilled_capacity(limit, input, get_fair_rate(limit, input));
  if (overflowing && get_fair_rate(limit, input) >= input.typical_cost)
    interval = std::min(interval, std::max(kReportInterval / 4, 2 * check_interval));
  // Spending is dated by its report, so a long interval would lengthen a short window.
  if (get_traits(limit.kind).is_sliding) {
    interval = std::min(interval, std::max({kMinInterval, limit.period / 128, 2 * check_interval}));
  }
  return interval;
}

}  // namespace

AllocationTarget compute_allocation(const Limit& limit, const AllocationInput& input) {
  const double rate = compute_target_rate(limit, input);
  const double tokens = input.contended ? compute_contended_tokens(limit, input, rate)
                                        : compute_uncontended_tokens(limit, input, rate);
  AllocationTarget target{
      .tokens = clamp_to_tokens(tokens),
      .max_tokens = clamp_to_tokens(input.contended ? tokens + rate * kReportIntervalSeconds / 4
                                                    : 1.5 * tokens),
      .report_interval = compute_report_interval(limit, input, rate)};
  if (rate == 0) return target;
  const double usable = 2 * rate * to_seconds(std::max(kReportInterval, target.report_interval)) +
                        8 * input.typical_cost;
  target.rate = RateFraction(
      static_cast<std::int64_t>(rate / get_refill_rate(limit) * kFullRate.to_double()));
  target.unfilled_capacity =
      clamp_to_tokens(std::min(usable, compute_unfilled_capacity(limit, input, rate) +
                                           (input.contended ? 2 * input.typical_cost : 0)));
  return target;
}

double get_refill_rate(const Limit& limit) {
  return get_traits(limit.kind).has_calendar_windows ? 0 : limit.get_rate_per_second();
}

double get_low_watermark(const Limit& limit) {
  if (get_traits(limit.kind).uses_permits) return limit.capacity.to_double() / 32;
  return std::min(get_refill_rate(limit) * kReportIntervalSeconds, limit.capacity.to_double() / 4);
}

}  // namespace allot::coordinator
