#pragma once

#include "common/meter/limit.h"

// Computes how much of a bucket one agent should lease. The results are estimates: TokenPool
// decides what can be leased, so an error here reduces accuracy but never safety.
namespace allot::coordinator {

// A bucket's state at one agent's lease request. Amounts are tokens; rates are tokens per second.
struct AllocationInput {
  double demand = 0;  // Of this agent.
  double typical_cost = 1;
  double unspent_tokens = 0;    // In its lease.
  Duration time_since_grant{};  // Since it last received tokens.
  Duration demand_age{};        // Since its demand last changed sharply.
  Duration refill_delay{};      // Until the pool has `typical_cost`.
  double total_demand = 0;      // Of all hot agents, including this one.
  double hot_agent_count = 1;
  double pool_tokens = 0;   // Available to lease now.
  double fleet_tokens = 0;  // `pool_tokens` plus unspent leased tokens.

  bool contended = false;  // The bucket is depleted, and demand exceeds refill.
};

struct AllocationTarget {
  RateFraction rate;
  Tokens tokens;             // The lease is topped up to this many.
  Tokens max_tokens;         // The agent releases tokens above this.
  Tokens unfilled_capacity;  // For `rate` to refill.
  Duration report_interval{};
};

AllocationTarget compute_allocation(const Limit& limit, const AllocationInput& input);

// Returns the tokens per second at which an empty bucket refills; 0 if it refills all at once.
double get_refill_rate(const Limit& limit);
// Returns the token count below which a continuously refilling bucket counts as empty.
double get_low_watermark(const Limit& limit);

}  // namespace allot::coordinator
