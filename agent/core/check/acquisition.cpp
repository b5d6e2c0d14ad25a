#include "agent/core/check/acquisition.h"

#include <algorithm>

namespace allot::agent {
namespace {

using namespace std::chrono_literals;

// The end of an outage cannot be predicted.
constexpr Duration kOutageRetryDelay = 1s;

void set_remaining(Acquisition& acquisition, Tokens remaining, const AgentContext& context) {
  agent::set_remaining(acquisition.decision, *acquisition.bucket, remaining, context.get_time());
}

void allow_acquisition(Acquisition& acquisition, TokenSource source, Tokens fleet_tokens,
                       const CheckParameters& parameters, const AgentContext& context) {
  acquisition.state = Acquisition::State::kAllowedTentative;
  acquisition.source = source;
  acquisition.cost_deducted = !parameters.peek;
  set_remaining(acquisition, parameters.peek ? fleet_tokens : fleet_tokens - acquisition.cost,
                context);
}

// An idle lease is released, and its rate refills nothing until the coordinator receives it.
Duration add_retry_margin(Duration wait, const BucketState& bucket, const AgentContext& context) {
  return wait == kForever || !bucket.demand.is_hot() ? wait : wait + 2 * context.round_trip + 2ms;
}

// The time until a token that is spent at `time`, in a window with no spending, expires.
Duration get_first_spend_duration(const Limit& limit, WallTime time) {
  return get_traits(limit.kind).has_calendar_windows ? compute_window(limit, time).end - time
                                                     : limit.period;
}

void evaluate_local_limiter(Acquisition& acquisition, TokenSource source,
                            const CheckParameters& parameters, const AgentContext& context) {
  BucketState& bucket = *acquisition.bucket;
  LocalLimiter& spend_limiter = bucket.get_local_limiter(context);
  std::optional<LocalLimiter> preview;
  if (bucket.get_tier() != bucket.get_spend_tier())
    preview = spend_limiter.make_preview(bucket.get_limit());
  const LocalLimiter& limiter = preview ? *preview : spend_limiter;
  const Tokens tokens = limiter.get_tokens() - bucket.permits.get_used_permits();
  const Tokens amount = acquisition.cost + limiter.scale_by_fraction(acquisition.min_remaining);
  // Assumes that every other agent has the same proportion of its fraction left.
  const Tokens fleet_tokens =
      source == TokenSource::kLocal
          ? tokens
          : clamp_to_tokens(tokens.to_double() * bucket.get_limit().capacity.to_double() /
                            limiter.get_capacity().to_double());
  if (amount <= tokens) {
    allow_acquisition(acquisition, source, fleet_tokens, parameters, context);
  } else {
    Duration wait = bucket.uses_permits() ? kReportInterval : limiter.get_time_until(amount);
    // The spending may expire sooner under the tier that it was spent under.
    if (preview && !bucket.uses_permits() && amount <= limiter.get_capacity())
      wait = std::min(wait, spend_limiter.get_time_until(amount + spend_limiter.get_capacity() -
                                                         limiter.get_capacity()));
    if (source == TokenSource::kFallback && wait == kForever) wait = kOutageRetryDelay;
    deny_acquisition(acquisition, DenyReason::kExhausted, wait, context);
    set_remaining(acquisition,
                  std::min(fleet_tokens, acquisition.get_required_tokens() - Tokens(1)), context);
  }
  if (!get_traits(bucket.get_limit().kind).has_refill_rate) {
    acquisition.decision.time_until_full =
        limiter.get_spent_tokens()
            ? limiter.get_time_until(limiter.get_capacity())
            : get_first_spend_duration(bucket.get_limit(), context.clock.get_wall_time());
  }
}

void evaluate_outage_policy(Acquisition& acquisition, const CheckParameters& parameters,
                            const AgentContext& context) {
  const BucketState& bucket = *acquisition.bucket;
  acquisition.decision.degraded = true;
  switch (bucket.get_budget().on_outage) {
    case OutagePolicy::kFallback:
      return evaluate_local_limiter(acquisition, TokenSource::kFallback, parameters, context);
    case OutagePolicy::kDeny:
      return deny_acquisition(acquisition, DenyReason::kOutage, kOutageRetryDelay, context);
    case OutagePolicy::kAllow:
      return allow_acquisition(
          acquisition, TokenSource::kFallback,
          bucket.fleet_estimate.get_max_remote_tokens(bucket.get_limit(), context.get_time()),
          parameters, context);
  }
}

// Returns the estimated time for the checks ahead of `acquisition`, or none if there are none.
std::optional<Duration> estimate_queue_delay(const Acquisition& acquisition,
                                             const CheckParameters& parameters) {
  const BucketState& bucket = *acquisition.bucket;
  const WaitQueue& queue = *bucket.wait_queue;
  const bool is_blocked = queue.has_waiter_before(parameters.arrival_sequence, false) ||
                          (acquisition.min_remaining && parameters.can_wait &&
                           queue.has_waiter_before(parameters.arrival_sequence, true));
  if (!is_blocked) return std::nullopt;
  const double rate = bucket.get_limit().get_rate_per_second();
  return kReportInterval +
         (rate > 0
              ? clamp_to_duration((queue.get_normal_cost() + acquisition.cost.to_double()) / rate)
              : 0ms);
}

bool can_spend_from_lease(const Acquisition& acquisition, Tokens tokens,
                          const CheckParameters& parameters, Time now) {
  const BucketState& bucket = *acquisition.bucket;
  return acquisition.cost <= tokens &&
         (!acquisition.min_remaining ||
          bucket.fleet_estimate.has_min_remaining(acquisition.min_remaining, now)) &&
         (!bucket.uses_permits() || parameters.peek ||
          parameters.ticket_ttl <= bucket.permits.get_acknowledged_ttl());
}

void escrow_cost(BucketState& bucket, Tokens cost) {
  bucket.lease.get_bucket().escrow_tokens(cost);
  if (bucket.uses_permits()) bucket.permits.acquire_permits(cost);
}

// Leased spending in an outage also counts against the fallback fraction, so the two do not add up.
void mirror_to_local_limiter(BucketState& bucket, Tokens cost, const AgentContext& context) {
  if (bucket.get_budget().on_outage != OutagePolicy::kFallback) return;
  LocalLimiter& limiter = bucket.get_local_limiter(context);
  limiter.spend_up_to(cost, limiter.get_capacity() + cost * 4);
}

}  // namespace

void set_remaining(ItemDecision& item_decision, const BucketState& bucket, Tokens remaining,
                   Time now) {
  const Limit& limit = bucket.get_limit();
  item_decision.remaining = std::clamp(remaining, Tokens(), limit.capacity);
  if (!get_traits(limit.kind).has_refill_rate) {
    item_decision.time_until_full = bucket.fleet_estimate.get_time_until_full(now);
  } else if (limit.tokens) {
    const double missing = (limit.capacity - item_decision.remaining).to_double();
    item_decision.time_until_full =
        Duration(clamp_to_tokens(missing * static_cast<double>(limit.period.count()) /
                                 limit.tokens.to_double())
                     .count());
  } else {
    item_decision.time_until_full =
        item_decision.remaining == limit.capacity ? Duration() : kForever;
  }
}

void evaluate_acquisition(Acquisition& acquisition, const CheckParameters& parameters,
                          const AgentContext& context) {
  BucketState& bucket = *acquisition.bucket;
  const Limit& limit = bucket.get_limit();
  acquisition.state = Acquisition::State::kUndecided;
  acquisition.source = TokenSource::kNone;
  acquisition.crosses_low_watermark = false;
  acquisition.decision = make_item_decision(bucket);
  if (limit.unlimited) [[unlikely]] {
    acquisition.state = Acquisition::State::kAllowedTentative;
    acquisition.cost_deducted = false;
    acquisition.decision.limit = acquisition.decision.remaining = kMaxTokens;
    return;
  }
  bucket.lease.get_bucket().advance(context.get_time());
  const Tokens amount = acquisition.get_required_tokens();
  if (amount > limit.capacity)
    return deny_acquisition(acquisition, DenyReason::kTooLarge, kForever, context);
  if (bucket.wait_queue) [[unlikely]] {
    if (const auto wait = estimate_queue_delay(acquisition, parameters))
      return deny_acquisition(acquisition, DenyReason::kExhausted, *wait, context);
  }
  if (bucket.is_local())
    return evaluate_local_limiter(acquisition, TokenSource::kLocal, parameters, context);
  const Tokens tokens = bucket.lease.get_usable_tokens();
  if (can_spend_from_lease(acquisition, tokens, parameters, context.get_time())) {
    acquisition.crosses_low_watermark =
        bucket.lease.crosses_low_watermark(tokens, acquisition.cost);
    return allow_acquisition(acquisition, TokenSource::kLeasedBucket,
                             bucket.fleet_estimate.get_remote_tokens() + tokens, parameters,
                             context);
  }
  if (acquisition.timed_out || bucket.is_unreachable(context))
    return evaluate_outage_policy(acquisition, parameters, context);
  // The coordinator decides a cost that the lease cannot cover, if the fleet may have the tokens.
  const Duration lease_wait = acquisition.min_remaining
                                  ? kForever
                                  : bucket.lease.get_bucket().get_time_until(acquisition.cost);
  const bool exceeds_lease = lease_wait == kForever &&
                             amount > clamp_to_tokens(4 * bucket.demand.get_typical_cost()) &&
                             amount <= bucket.fleet_estimate.get_remote_tokens() + tokens;
  // After an idle period the contention may be over, and this may be the retry of a check that
  // another agent denied.
  const bool was_idle =
      bucket.fleet_estimate.is_contended() && lease_wait == kForever &&
      context.get_time() >= bucket.demand.get_last_check_time() + kReportInterval / 2;
  if (exceeds_lease || was_idle || !bucket.fleet_estimate.should_deny(amount, context.get_time()))
    return;
  // The lease may be trimmed meanwhile, and other leases may overflow before the bucket is nearly
  // full.
  const Duration reliable_wait = amount * 2 <= limit.capacity ? lease_wait : kForever;
  const Duration wait = std::min(
      reliable_wait, bucket.fleet_estimate.compute_retry_delay(amount, limit, context.get_time()));
  deny_acquisition(acquisition, DenyReason::kExhausted, add_retry_margin(wait, bucket, context),
                   context);
}

void deny_acquisition(Acquisition& acquisition, DenyReason reason, Duration retry_after,
                      const AgentContext& context) {
  const BucketState& bucket = *acquisition.bucket;
  acquisition.state = Acquisition::State::kDeniedTentative;
  acquisition.source = TokenSource::kNone;
  acquisition.decision.reason = reason;
  acquisition.decision.retry_after = std::max(retry_after, Duration(1));
  const bool estimated = reason == DenyReason::kExhausted || bucket.fleet_estimate.is_known();
  const Tokens known =
      estimated ? bucket.fleet_estimate.get_remote_tokens() + bucket.lease.get_bucket().get_tokens()
                : bucket.get_limit().capacity;
  set_remaining(acquisition, std::min(known, acquisition.get_required_tokens() - Tokens(1)),
                context);
}

void escrow_acquisition(Acquisition& acquisition, Time now) {
  escrow_cost(*acquisition.bucket, acquisition.cost);
  acquisition.spent_at = acquisition.bucket->fleet_estimate.get_coordinator_time(now);
  acquisition.state = Acquisition::State::kAllowedFinal;
  acquisition.source = TokenSource::kEscrow;
  acquisition.lease_generation = acquisition.bucket->lease.get_bucket().get_lease_generation();
}

void apply_grant_result(Acquisition& acquisition, TokenRequest::Mode mode, Duration wait,
                        Time spent_at, const AgentContext& context) {
  const BucketState& bucket = *acquisition.bucket;
  if (wait != Duration()) {
    deny_acquisition(acquisition, DenyReason::kExhausted, add_retry_margin(wait, bucket, context),
                     context);
    acquisition.state = Acquisition::State::kDeniedFinal;
    return;
  }
  acquisition.state = Acquisition::State::kAllowedFinal;
  acquisition.source = mode == TokenRequest::Mode::kDebit    ? TokenSource::kPool
                       : mode == TokenRequest::Mode::kEscrow ? TokenSource::kEscrow
                                                             : TokenSource::kNone;
  acquisition.lease_generation = bucket.lease.get_bucket().get_lease_generation();
  acquisition.spent_at = spent_at;
  acquisition.cost_deducted = mode != TokenRequest::Mode::kPeek;
  set_remaining(acquisition,
                bucket.fleet_estimate.get_remote_tokens() + bucket.lease.get_bucket().get_tokens(),
                context);
}

void commit_acquisition(Acquisition& acquisition, const CheckParameters& parameters,
                        const AgentContext& context) {
  BucketState& bucket = *acquisition.bucket;
  LeasedBucket& leased = bucket.lease.get_bucket();
  if (acquisition.is_denied()) return;
  bucket.set_spend_tier(acquisition.tier, context);
  if (bucket.uses_permits()) bucket.permits.record_ticket(parameters.ticket_ttl);
  if (acquisition.source == TokenSource::kFallback && acquisition.records_debt)
    return bucket.add_charge(acquisition.cost, context);
  switch (acquisition.source) {
    case TokenSource::kLeasedBucket:
      if (bucket.is_unreachable(context))
        mirror_to_local_limiter(bucket, acquisition.cost, context);
      bucket.uses_permits() ? escrow_cost(bucket, acquisition.cost)
                            : leased.spend(acquisition.cost);
      if (parameters.reserve)
        acquisition.spent_at = bucket.fleet_estimate.get_coordinator_time(context.get_time());
      break;
    case TokenSource::kEscrow:
      leased.advance(context.get_time());
      if (bucket.uses_permits() || acquisition.lease_generation != leased.get_lease_generation())
        break;
      leased.release_escrow(acquisition.cost);
      leased.spend(acquisition.cost);
      break;
    case TokenSource::kFallback:
    case TokenSource::kLocal: {
      LocalLimiter& limiter = bucket.get_local_limiter(context);
      if (parameters.reserve) limiter.enable_refund_history();
      // on_outage: allow can exceed the capacity. What may be refunded must be counted in full.
      limiter.spend_up_to(acquisition.cost,
                          parameters.reserve ? kMaxSpent : bucket.get_limit().capacity);
      acquisition.spent_at = context.get_time();
      if (bucket.uses_permits()) bucket.permits.acquire_permits(acquisition.cost);
      if (acquisition.source == TokenSource::kLocal) break;
      bucket.uses_permits() ? bucket.lease.schedule_report()
                            : bucket.add_fallback_spending(acquisition.cost, context);
      break;
    }
    case TokenSource::kPool:
    case TokenSource::kNone:
      break;
  }
}

void roll_back_acquisition(Acquisition& acquisition, const AgentContext& context) {
  BucketState& bucket = *acquisition.bucket;
  const TokenSource source = std::exchange(acquisition.source, TokenSource::kNone);
  if (source == TokenSource::kPool)
    bucket.add_refund({acquisition.cost, acquisition.spent_at}, context);
  if (source != TokenSource::kEscrow) return;
  if (bucket.uses_permits()) return bucket.release_permits(acquisition.cost, context);
  bucket.lease.get_bucket().advance(context.get_time());
  if (acquisition.lease_generation == bucket.lease.get_bucket().get_lease_generation())
    bucket.lease.get_bucket().release_escrow(acquisition.cost);
}

}  // namespace allot::agent
