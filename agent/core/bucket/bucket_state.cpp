#include "agent/core/bucket/bucket_state.h"

#include <algorithm>

namespace allot::agent {

BucketState::BucketState(std::shared_ptr<BudgetState> budget, std::string_view bucket_key,
                         std::uint32_t table_index, std::uint64_t id, Ledger& ledger)
    : budget_state(std::move(budget)),
      key(bucket_key),
      hash(budget_state->hash_key(key)),
      instance_id(id),
      index(table_index),
      shard(compute_shard(budget_state->shard_seed, key)),
      ledger_(ledger) {}

Limit BucketState::resolve_tier_limit(TierId tier) const {
  return resolve_limit(get_budget(), budget_state->overrides, key,
                       budget_state->tiers.get_name(tier));
}

void BucketState::refresh_limit(TierId tier, const AgentContext& context) {
  if (is_limit_current(tier)) return;
  if (local_limiter_ && budget_version_ != budget_state->version &&
      local_limiter_->apply_limit_change(resolve_tier_limit(get_spend_tier()),
                                         context.clock.with_time(budget_state->changed_at))) {
    ++limiter_generation_;
  }
  if (local_limiter_ && !spend_tier_ && tier_ != tier) reset_local_limiter();
  const Limit new_limit = resolve_tier_limit(tier);
  budget_version_ = budget_state->version;
  tier_ = tier;
  fleet_estimate.clear_exhaustion();
  if (new_limit != limit_) {
    limit_ = new_limit;
    fleet_estimate.reset();
    lease.schedule_request();
  }
  lease.update_usability(is_leased(), limit_);
  if (!is_leased()) demand.mark_cold();
}

void BucketState::set_spend_tier(TierId tier, const AgentContext& context) {
  if (local_limiter_ && tier != get_spend_tier()) {
    const Limit old_limit = resolve_tier_limit(get_spend_tier());
    const Limit limit = resolve_tier_limit(tier);
    *local_limiter_ = get_local_limiter(context).make_preview(limit);
    // Earlier spending may have expired sooner than it would now, so it cannot be refunded.
    const bool expires_later = get_traits(limit.kind).has_refill_rate
                                   ? limit.get_rate_per_second() < old_limit.get_rate_per_second()
                                   : limit.period > old_limit.period;
    if (expires_later) ++limiter_generation_;
  }
  spend_tier_ = tier;
}

void BucketState::reset_local_limiter() {
  local_limiter_.reset();
  limiter_bounded_ = false;
  ++limiter_generation_;
}

LocalLimiter& BucketState::get_local_limiter(const AgentContext& context) {
  const RateFraction fraction =
      is_local() ? kFullRate : lease.get_fallback_fraction(context.fleet_size, context.get_time());
  if (!local_limiter_) {
    const bool starts_empty = context.assumed_empty_at && !is_local();
    const ClockReading start =
        context.clock.with_time(starts_empty ? *context.assumed_empty_at : context.get_time());
    local_limiter_ = std::make_unique<LocalLimiter>(resolve_tier_limit(get_spend_tier()), start);
    local_limiter_->advance(fraction, start);
    if (starts_empty) local_limiter_->spend(local_limiter_->get_capacity());
  }
  local_limiter_->advance(fraction, context.clock);
  if (unmetered_charge_ && is_unreachable(context))
    local_limiter_->spend(std::exchange(unmetered_charge_, {}));
  if (!is_local() && tier_ == get_spend_tier() && !std::exchange(limiter_bounded_, true)) {
    const Tokens max_tokens = local_limiter_->scale_by_fraction(
        fleet_estimate.get_max_remote_tokens(limit_, context.get_time()) +
        lease.get_bucket().get_tokens());
    local_limiter_->spend(local_limiter_->get_tokens() - max_tokens);
  }
  return *local_limiter_;
}

Adjustment& BucketState::edit_adjustment(const AgentContext& context) {
  Ledger::Item item = adjustments.get_open_item();
  if (!item) {
    item = std::make_shared<LedgerItem>(
        LedgerItem{{.budget = budget_state->name, .key = key}, index, shard});
    ledger_.add(item);
    adjustments.add(item);
  }
  ledger_.record_change(*item);
  LedgerRecord& record = item->record;
  record.budget_id = budget_state->id;
  record.updated_at = context.clock.get_wall_time();
  record.adjustment.tier = budget_state->tiers.get_name(get_spend_tier());
  return record.adjustment;
}

void BucketState::add_charge(Tokens amount, const AgentContext& context) {
  set_spend_tier(tier_, context);
  if (limit_.unlimited) return;
  lease.get_bucket().advance(context.get_time());
  const bool metered = is_local() || is_unreachable(context);
  if (metered) get_local_limiter(context).spend(amount);
  if (is_local()) return;
  const Tokens leased_amount = std::min(amount, lease.get_usable_tokens());
  lease.get_bucket().spend(leased_amount);
  if (leased_amount == amount) return;
  if (!metered) unmetered_charge_ = std::min(kMaxSpent, unmetered_charge_ + amount - leased_amount);
  Tokens& charge = edit_adjustment(context).charge;
  charge = std::min(kMaxSpent, charge + amount - leased_amount);
}

void BucketState::add_refund(Refund refund, const AgentContext& context) {
  std::vector<Refund>& refunds = edit_adjustment(context).refunds;
  if (refunds.size() == kMaxRefunds) {
    // Merging at the earlier `spent_at` can only reduce the credit.
    refund = {std::min(kMaxTokens, refund.tokens + refunds.back().tokens),
              std::min(refund.spent_at, refunds.back().spent_at)};
    refunds.pop_back();
  }
  refunds.push_back(refund);
  if (demand.is_hot() &&
      (fleet_estimate.is_exhausted(context.get_time()) || refunds.size() == kMaxRefunds))
    lease.schedule_report();
  fleet_estimate.clear_exhaustion();
  lease.invalidate_request();
}

void BucketState::add_fallback_spending(Tokens amount, const AgentContext& context) {
  Tokens& spent = edit_adjustment(context).fallback_spent_tokens;
  spent = std::min(kMaxSpent, spent + amount);
}

void BucketState::refund_fallback_spending(LedgerItem& item, Tokens amount,
                                           const AgentContext& context) {
  Tokens& spent = item.record.adjustment.fallback_spent_tokens;
  if (!item.sealed) {
    spent -= std::min(spent, amount);
    if (!item.record.erased) ledger_.record_change(item);
    return;
  }
  if (!item.receipt) {
    item.record.deferred_refund = std::min(spent, item.record.deferred_refund + amount);
    if (!item.record.erased) ledger_.record_change(item);
    return;
  }
  if (const Refund refund = item.take_refund(amount); refund.tokens) add_refund(refund, context);
}

void BucketState::handle_receipt(LedgerItem& item, const Receipt& receipt) {
  item.receipt = receipt;
  unmetered_charge_ -= std::min(unmetered_charge_, item.record.adjustment.charge);
  adjustments.erase(item, ledger_);
  if (Ledger::Item refund_item = ledger_.add_deferred_refund(item))
    adjustments.add(std::move(refund_item));
}

void BucketState::expire_fallback_spending(const AgentContext& context) {
  const Ledger::Item item = adjustments.get_open_item();
  if (!item) return;
  Adjustment& adjustment = item->record.adjustment;
  if (adjustment.fallback_spent_tokens)
    adjustment.fallback_spent_tokens =
        std::min(adjustment.fallback_spent_tokens, get_local_limiter(context).get_spent_tokens());
  if (!adjustment.has_spending() && adjustment.refunds.empty()) adjustments.erase(*item, ledger_);
}

void BucketState::release_permits(Tokens count, const AgentContext& context) {
  permits.release_permits(count);
  if (is_local()) return;
  lease.get_bucket().advance(context.get_time());
  if (lease.release_unused_permits(permits.get_used_permits()) < count) lease.schedule_report();
  if (!demand.is_hot() || !permits.get_used_permits()) fleet_estimate.clear_exhaustion();
}

void BucketState::update_state(const AgentContext& context) {
  refresh_limit(tier_, context);
  lease.get_bucket().advance(context.get_time());
  if (demand.update_estimate(context.get_time(), false)) lease.schedule_request();
  // While disconnected, a release cannot be reported, and the tokens may still be needed.
  if (is_connected(context) && (!demand.is_hot() || !lease.is_usable()))
    lease.get_bucket().release_lease();
  if (adjustments.empty()) return;
  budget_state->deleted ? adjustments.clear(ledger_) : expire_fallback_spending(context);
}

Time BucketState::get_limiter_expiry(const AgentContext& context) {
  const LocalLimiter& limiter = get_local_limiter(context);
  // With nothing spent, only clamped spending is left.
  const Duration delay =
      limiter.get_spent_tokens() ? limiter.get_time_until(limiter.get_capacity()) : kFallbackTtl;
  return add_duration(context.get_time(), std::min(delay, kFallbackTtl));
}

std::optional<Time> BucketState::get_next_update_time(const AgentContext& context) {
  const bool awaits_link = is_linked() || lease.is_request_in_flight();
  const bool in_use = pin_count_ > 0 || awaits_link;
  if (budget_state->deleted) return in_use ? std::optional(kNever) : std::nullopt;
  const bool can_request = is_connected(context) && !awaits_link;
  const Time request_at =
      can_request ? lease.get_next_request_time(make_report_input(context)) : kNever;
  if (demand.is_hot()) return std::min(demand.get_next_update_time(), request_at);
  if (can_request && !adjustments.empty()) return request_at;
  if (in_use) return kNever;
  if (!adjustments.empty()) {
    // Once fallback spending has expired, the bucket can be evicted.
    const Ledger::Item open_item = adjustments.get_open_item();
    const bool expires = open_item && open_item->record.adjustment.fallback_spent_tokens;
    return expires ? get_limiter_expiry(context) : kNever;
  }
  const std::optional<Time> report_expires_at =
      lease.get_report_expiry((*context.acknowledged_sequences)[shard], permits.get_ticket_ttl());
  if (report_expires_at && context.get_time() < *report_expires_at)
    return is_connected(context) ? context.get_time() + kReportInterval : *report_expires_at;
  // Once its spending is reported, the local limiter only stops a flapping link from allowing a new
  // burst. Capacity for other buckets has priority over that.
  const bool needs_capacity =
      is_connected(context) && !is_local() && budget_state->key_count > kMaxBucketsPerBudget / 2;
  if (local_limiter_ && !needs_capacity && !get_local_limiter(context).empty())
    return get_limiter_expiry(context);
  return std::nullopt;
}

bool BucketState::needs_report(const AgentContext& context) const {
  if (!is_connected(context)) return false;
  if (budget_state->deleted) return lease.has_pending_items() && !lease.is_request_in_flight();
  return lease.needs_report(make_report_input(context));
}

void BucketState::write_report(BucketReport& report, std::uint64_t sequence,
                               const AgentContext& context) {
  const Time now = context.get_time();
  LeasedBucket& leased = lease.get_bucket();
  leased.advance(now);
  report.type = lease.get_report_type(make_report_input(context));
  const bool is_request = report.type == BucketReport::Type::kLeaseRequest;
  if (is_request && demand.is_hot()) demand.update_estimate(now, true);
  // The pool pays the full cost of the in-flight items, and may need these tokens for that.
  if (is_request && !lease.get_in_flight_items().empty()) leased.release_tokens();
  if (is_connected(context) && !demand.is_hot()) leased.release_lease();
  report.bucket.budget = budget_state->id;
  report.bucket.key = key;
  report.shard = shard;
  report.generation = budget_state->generation;
  report.correlation_id = get_correlation_id();
  report.tier = budget_state->tiers.get_name(tier_);
  report.demand = demand.get_token_rate();
  report.typical_cost = demand.is_hot() ? demand.get_typical_cost() : 0;
  lease.write_report(report, sequence, {budget_version_, tier_}, make_report_input(context));
  permits.write_report(report, is_local() ? Tokens() : permits.get_unleased_permits(leased));
  adjustments.write_report(report, now);
  if (is_request) demand.end_report_window();
}

void BucketState::apply_grant(const Grant& grant, const AgentContext& context) {
  const Time now = context.get_time();
  lease.end_request(grant.status, now);
  refresh_limit(tier_, context);
  if (grant.status == Grant::Status::kUnavailable)
    adjustments.schedule_resend(now + kReportInterval);
  if (grant.status != Grant::Status::kOk) return;
  if (grant.lease) {
    lease.apply_lease(grant, *grant.lease, permits, uses_permits(), budget_state->hash_seed, now);
    lease.update_usability(is_leased(), limit_);
  }
  lease.update_estimate(grant, fleet_estimate, {budget_version_, tier_}, uses_permits(), now);
  limiter_bounded_ = false;
}

void BucketState::apply_recall(const Recall& recall, const AgentContext& context) {
  lease.apply_recall(recall, context.get_time());
  if (recall.release_all) fleet_estimate.clear_exhaustion();
}

void BucketState::handle_new_session(std::uint64_t last_received_sequence, bool new_epoch) {
  adjustments.schedule_resend(Time());
  fleet_estimate.clear_exhaustion();
  const bool report_lost = lease.handle_new_session(last_received_sequence, new_epoch);
  if (!is_local() && (report_lost || permits.get_unleased_permits(lease.get_bucket())))
    lease.schedule_report();
}

}  // namespace allot::agent
