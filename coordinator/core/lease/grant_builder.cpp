#include "coordinator/core/lease/grant_builder.h"

#include <algorithm>
#include <cmath>

namespace allot::coordinator {
namespace {

using namespace std::chrono_literals;

// A constant, because the time at which a ticket is settled is unknown.
constexpr Duration kConcurrencyRetryDelay = 100ms;
// An exhaustion notice outlasts the report interval, so it is renewed before a check must wait.
constexpr Duration kExhaustionOverlap = kReportInterval / 2;

Tokens get_typical_cost(const BucketReport& request) {
  return std::max(Tokens(1), clamp_to_tokens(std::ceil(request.typical_cost)));
}

bool is_overloaded(const TokenPool& pool) {
  return pool.get_demand() >= 0.9 * get_refill_rate(pool.get_limit()) && pool.get_demand() > 0;
}

// A leased rate, and what it refills meanwhile, is released only with a later report.
Duration compute_retry_delay(const TokenPool& pool, Tokens amount) {
  const Duration delay = pool.compute_refill_time(amount, pool.get_leased_capacity());
  if (delay == kForever) return kForever;
  if (pool.get_traits().uses_permits) return kConcurrencyRetryDelay;
  const bool is_dated_by_report =
      pool.get_leased_capacity() && !pool.get_traits().has_calendar_windows;
  // The rate may yet be leased to a hot agent, and refills nothing while that grant is in flight.
  const bool may_lease_rate = pool.get_hot_agent_count() > 0 && pool.get_traits().has_refill_rate &&
                              pool.get_limit().capacity >= amount * 2;
  return std::max(delay, Duration(1)) + (pool.get_leased_rate() || is_dated_by_report
                                             ? kReportInterval
                                         : may_lease_rate ? kReportInterval / 8
                                                          : 0ms);
}

void update_depletion(Bucket& bucket, const BucketReport& request, bool exhausted) {
  const TokenPool& pool = bucket.pool;
  const double low_watermark = get_low_watermark(pool.get_limit());
  bucket.overloaded_since =
      is_overloaded(pool) ? std::min(bucket.overloaded_since, bucket.get_time()) : kNever;
  // After two overloaded report intervals all leases have shrunk, so a recall would return nothing.
  const bool is_low = pool.get_traits().has_refill_rate &&
                      pool.get_fleet_tokens().to_double() < low_watermark &&
                      bucket.overloaded_since <= bucket.get_time() - 2 * kReportInterval;
  if (exhausted || is_low) bucket.depleted = true;
  if (pool.get_available_tokens().to_double() >
      std::max(2 * low_watermark, 2 * request.typical_cost))
    bucket.depleted = false;
}

struct DebitResult {
  Tokens granted_tokens;
  Tokens escrowed_tokens;
  std::optional<Tokens> min_denied_tokens;
};

DebitResult debit_token_requests(Bucket& bucket, const AgentLease* agent_lease,
                                 const BucketReport& request, Grant& grant) {
  TokenPool& pool = bucket.pool;
  DebitResult debit;
  for (const TokenRequest& token_request : request.token_requests) {
    const Tokens amount = token_request.cost + token_request.min_remaining;
    const bool is_available = amount <= pool.get_available_tokens();
    grant.retry_delays.push_back(is_available ? Duration() : Duration(1));
    if (!is_available)
      debit.min_denied_tokens = std::min(amount, debit.min_denied_tokens.value_or(amount));
    if (!is_available || token_request.mode == TokenRequest::Mode::kPeek) continue;
    if (token_request.mode == TokenRequest::Mode::kEscrow && agent_lease != nullptr) {
      pool.escrow_tokens(*agent_lease, token_request.cost);
      debit.escrowed_tokens += token_request.cost;
    } else {
      pool.spend(token_request.cost);
    }
    debit.granted_tokens += token_request.cost;
  }
  // Compute the delays last, after later and smaller requests have been debited.
  for (std::size_t index = 0; index < request.token_requests.size(); ++index) {
    if (grant.retry_delays[index] != 0s)
      grant.retry_delays[index] = compute_retry_delay(
          pool, request.token_requests[index].cost + request.token_requests[index].min_remaining);
  }
  return debit;
}

// Every agent may assume an even fraction, so only the excess is counted. A larger fraction stays
// counted until the agent's next request shows that it has received a smaller one.
RateFraction assign_fallback_fraction(TokenPool& pool, const AgentLease& agent_lease,
                                      const GrantContext& context) {
  const RateFraction even = kFullRate / context.fleet_size;
  const RateFraction fair(
      static_cast<std::int64_t>(agent_lease.demand / pool.get_demand() * kFullRate.to_double()));
  const RateFraction available =
      context.fallback_unknown ? RateFraction()
                               : kFullRate - pool.get_extra_fallback() + agent_lease.extra_fallback;
  pool.grant_extra_fallback(
      agent_lease, std::clamp(fair - even, RateFraction(), std::max(RateFraction(), available)));
  return std::max(RateFraction(1), std::min(fair, even + agent_lease.granted_extra_fallback));
}

// A fixed window's lease expires just before the boundary, so that it counts in its own window.
Duration compute_lease_ttl(const TokenPool& pool) {
  if (!pool.get_traits().has_calendar_windows) return add_drift_margin(kLeaseTtl);
  const Duration remaining = pool.get_meter_state().reference_time.time_since_epoch() -
                             pool.get_clock().get_wall_time().time_since_epoch();
  return std::clamp(remaining - 1ms, Duration(), add_drift_margin(kLeaseTtl));
}

AllocationInput make_allocation_input(const Bucket& bucket, const AgentLease& agent_lease,
                                      const BucketReport& request) {
  const TokenPool& pool = bucket.pool;
  return {.demand = agent_lease.demand,
          .typical_cost = std::max(1.0, request.typical_cost),
          .unspent_tokens = agent_lease.unspent_tokens.to_double(),
          .time_since_grant = bucket.get_time() - agent_lease.granted_at,
          .demand_age = bucket.get_time() - agent_lease.demand_changed_at,
          .refill_delay =
              pool.compute_refill_time(get_typical_cost(request), pool.get_leased_capacity()),
          .total_demand = pool.get_demand(),
          .hot_agent_count = static_cast<double>(pool.get_hot_agent_count()),
          .pool_tokens = pool.get_available_tokens().to_double(),
          .fleet_tokens = pool.get_fleet_tokens().to_double(),

          .contended = is_contended(bucket, request)};
}

Lease build_lease(Bucket& bucket, const AgentLease& agent_lease, const BucketReport& request,
                  Tokens escrowed, const GrantContext& context) {
  TokenPool& pool = bucket.pool;
  const Time now = bucket.get_time();
  const bool is_hot = agent_lease.demand > 0;
  AllocationTarget target{.report_interval =
                              context.can_lease ? kReportInterval : kReportInterval / 8};
  if (is_hot && context.can_lease && pool.get_available_tokens() >= Tokens()) {
    target =
        compute_allocation(pool.get_limit(), make_allocation_input(bucket, agent_lease, request));
  }
  const Duration ownership_ttl = get_remaining_time(context.deadline, now);
  const Duration ttl = std::min(compute_lease_ttl(pool), ownership_ttl);
  target.report_interval =
      std::min(target.report_interval, std::max(ownership_ttl / 2, kReportInterval / 8));
  Lease lease{.limit = pool.get_limit(),
              .increment = pool.grow_lease(agent_lease, target, escrowed),
              .duration = std::clamp(subtract_drift_margin(ttl), Duration(), kLeaseTtl),
              .max_leased_capacity = std::min(kMaxTokens, target.tokens + target.unfilled_capacity),
              .max_leased_tokens = target.max_tokens,
              .max_leased_rate = agent_lease.stale
                                     ? RateFraction()
                                     : std::min(kFullRate, target.rate + target.rate / 32),
              .report_interval = target.report_interval};
  // Other agents release rate at their own reports, so a lease below its target reports sooner.
  if (agent_lease.rate < target.rate - target.rate / 8) lease.report_interval = kReportInterval / 8;
  if (is_hot) lease.fallback_fraction = assign_fallback_fraction(pool, agent_lease, context);
  Time expires_at = now + ttl;
  if (pool.get_traits().uses_permits) {
    expires_at += add_drift_margin(request.ticket_ttl);
    const double fair =
        is_hot ? agent_lease.demand / pool.get_demand() * pool.get_limit().capacity.to_double() : 0;
    lease.max_leased_capacity = bucket.depleted ? clamp_to_tokens(fair) : pool.get_limit().capacity;
    // Permits acquired in an outage may put the fleet over its limit, and must not be reused.
    if (pool.get_available_tokens() < Tokens()) lease.max_leased_capacity = {};
  }
  pool.set_expiry(agent_lease, expires_at);
  bucket.last_expiry = std::max(bucket.last_expiry, expires_at);
  return lease;
}

std::optional<ExhaustionNotice> build_exhaustion_notice(const Bucket& bucket,
                                                        const BucketReport& request,
                                                        const Grant& grant,
                                                        const DebitResult& debit, bool exhausted) {
  const TokenPool& pool = bucket.pool;
  if (bucket.budget_state->get_budget().enforcement == Enforcement::kExact) return std::nullopt;
  const bool is_hot = request.demand > 0 && grant.lease;
  if (!is_hot && pool.get_traits().uses_permits) return std::nullopt;
  const Duration max_duration =
      is_hot ? grant.lease->report_interval + kExhaustionOverlap : kReportInterval;
  if (is_hot && is_contended(bucket, request)) {
    const Tokens cost = get_typical_cost(request);
    return ExhaustionNotice{Tokens(), max_duration, cost,
                            compute_retry_delay(pool, std::min(cost, pool.get_limit().capacity)),
                            true};
  }
  if (!debit.min_denied_tokens && !(is_hot && exhausted)) return std::nullopt;
  const Tokens cost = std::min(debit.min_denied_tokens.value_or(kMaxTokens),
                               exhausted ? get_typical_cost(request) : kMaxTokens);
  const Duration delay = compute_retry_delay(pool, cost);
  if (pool.get_traits().uses_permits)
    return ExhaustionNotice{cost - Tokens(1), kConcurrencyRetryDelay / 2, cost, delay};
  const Duration min_delay = pool.compute_refill_time(cost, {});
  const bool leased_to_others = pool.get_leased_capacity() && min_delay == 0s;
  return ExhaustionNotice{cost - Tokens(1),
                          std::min({max_duration, kReportInterval + kExhaustionOverlap,
                                    leased_to_others ? delay : min_delay}),
                          cost, delay, leased_to_others};
}

}  // namespace

bool is_contended(const Bucket& bucket, const BucketReport& request) {
  const TokenPool& pool = bucket.pool;
  // An amount too small to divide among the agents is better debited from the pool per check.
  const double divisible = pool.get_traits().uses_permits ? get_low_watermark(pool.get_limit())
                                                          : get_refill_rate(pool.get_limit());
  const double cost = std::max(1.0, request.typical_cost);
  // So is a bucket that would overflow while its few tokens are leased, unless demand is high.
  const bool is_large_enough =
      pool.get_limit().capacity.to_double() >= 4 * cost || request.demand >= 16 * divisible;
  return bucket.depleted && is_overloaded(pool) && divisible >= cost && is_large_enough;
}

Tokens get_required_tokens(const BucketReport& request, const Bucket& bucket,
                           const AgentLease* agent_lease, Tokens capacity) {
  Tokens total_cost;
  Tokens min_remaining;
  for (const TokenRequest& token_request : request.token_requests) {
    if (token_request.cost + token_request.min_remaining > capacity) continue;
    total_cost = std::min(total_cost + token_request.cost, capacity);
    min_remaining = std::max(min_remaining, token_request.min_remaining);
  }
  const bool is_lease_empty = agent_lease != nullptr && request.demand > 0 &&
                              !agent_lease->unspent_tokens && !agent_lease->rate &&
                              !bucket.depleted;
  return request.token_requests.empty() && is_lease_empty
             ? std::min(get_typical_cost(request), capacity)
             : total_cost + min_remaining;
}

Grant build_grant(Bucket& bucket, AgentState& agent, const AgentLease* agent_lease,
                  const BucketReport& request, const GrantContext& context) {
  TokenPool& pool = bucket.pool;
  Grant grant{.correlation_id = request.correlation_id, .coordinator_time = bucket.get_time()};
  if (request.expects_refunds) bucket.dirty |= pool.enable_refund_history();
  DebitResult debit = debit_token_requests(bucket, agent_lease, request, grant);
  const Tokens local_capacity = agent_lease != nullptr ? agent_lease->capacity : Tokens();
  const bool exhausted = pool.get_available_tokens() < get_typical_cost(request) &&
                         (context.just_recalled || pool.get_leased_capacity() == local_capacity);
  update_depletion(bucket, request, exhausted);
  Tokens refilled;
  if (agent_lease != nullptr) {
    const Lease& lease = grant.lease.emplace(
        build_lease(bucket, *agent_lease, request, debit.escrowed_tokens, context));
    debit.granted_tokens += pool.get_limit().floor_tokens(lease.increment.tokens);
    refilled = clamp_to_tokens(get_refill_rate(pool.get_limit()) * agent_lease->rate.to_double() /
                               kFullRate.to_double() * to_seconds(lease.report_interval));
  }
  if (debit.granted_tokens) bucket.debit_write_ahead_tokens(debit.granted_tokens);
  bucket.recall.leased_since_end |= agent_lease != nullptr && debit.granted_tokens;
  if (request.expects_refunds || debit.granted_tokens || refilled) {
    Tokens& refundable = agent.refundable_tokens[bucket.id.budget];
    refundable = std::min(kMaxSpent, refundable + debit.granted_tokens + refilled);
  }
  grant.remaining = std::clamp(pool.get_fleet_tokens(), Tokens(), pool.get_limit().capacity);
  grant.min_pool_tokens = clamp_to_tokens(pool.get_available_tokens().to_double() -
                                          pool.get_demand() * 2 * to_seconds(kReportInterval));
  const Tokens spent_on_lease =
      pool.get_leased_capacity() - (pool.get_fleet_tokens() - pool.get_available_tokens());
  // The lease is about to be spent from, and in a window that counts until the window has passed.
  grant.time_to_full = pool.compute_refill_time(pool.get_limit().capacity,
                                                spent_on_lease + Tokens(grant.lease ? 1 : 0));
  grant.exhaustion = build_exhaustion_notice(bucket, request, grant, debit, exhausted);
  return grant;
}

Grant build_preview_grant(Bucket& bucket, Bucket& preview, AgentState& agent,
                          const AgentLease* agent_lease, const BucketReport& request,
                          const GrantContext& context) {
  Grant grant = build_grant(preview, agent, nullptr, request, context);
  if (agent_lease != nullptr) grant.lease = build_lease(bucket, *agent_lease, request, {}, context);
  // The spending may expire sooner under the bucket's own tier.
  const Tokens tier_capacity = preview.pool.get_limit().capacity;
  const auto shorten_delay = [&](Duration& delay, Tokens amount) {
    if (delay == 0s || amount > tier_capacity) return;
    delay =
        std::min(delay, compute_retry_delay(bucket.pool, amount + bucket.pool.get_limit().capacity -
                                                             tier_capacity));
  };
  for (std::size_t index = 0; index < request.token_requests.size(); ++index)
    shorten_delay(grant.retry_delays[index],
                  request.token_requests[index].cost + request.token_requests[index].min_remaining);
  if (grant.exhaustion) {
    shorten_delay(grant.exhaustion->retry_after, grant.exhaustion->cost);
    grant.exhaustion->duration =
        std::min(grant.exhaustion->duration, grant.exhaustion->retry_after);
  }
  return grant;
}

}  // namespace allot::coordinator
