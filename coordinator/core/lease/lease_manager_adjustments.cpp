// The part of LeaseManager that applies charges, fallback spending and refunds, each exactly once.
#include <algorithm>

#include "coordinator/core/lease/lease_manager.h"

namespace allot::coordinator {
namespace {

// The stored receipt also answers a resent predecessor, so it errs towards a smaller refund of
// either: the earlier `recorded_at`, and all `unrecorded_tokens`. `previous` is null if confirmed.
Receipt merge_receipts(const Receipt* previous, const Receipt& receipt) {
  if (previous == nullptr || previous->recorded_at + kFallbackTtl < receipt.recorded_at)
    return receipt;
  return {receipt.id, previous->recorded_at,
          std::min(kMaxSpent, previous->unrecorded_tokens + receipt.unrecorded_tokens)};
}

}  // namespace

void LeaseManager::handle_adjustments(Bucket& bucket, AgentState& agent,
                                      const BucketReport& report) {
  absl::InlinedVector<Receipt, 1> receipts;
  bool charged = false;
  if (report.expects_refunds) bucket.dirty |= bucket.pool.enable_refund_history();
  for (const Adjustment& adjustment : report.adjustments) {
    const AdjustmentId& id = adjustment.id;
    // An agent that restarts with --data takes over what its previous process may refund.
    if (AgentState* source = registry_.find(id.source); source != nullptr && source != &agent) {
      const Tokens inherited = std::exchange(source->refundable_tokens[bucket.id.budget], {});
      Tokens& refundable = agent.refundable_tokens[bucket.id.budget];
      refundable = std::min(kMaxSpent, refundable + inherited);
    }
    const Receipt* last = buckets_.get_receipts().find(bucket.id, id.source);
    const std::uint64_t last_sequence = last != nullptr ? last->id.sequence : 0;
    // Its predecessor was rejected, and the agent will resend both.
    if (adjustment.previous_sequence > last_sequence) continue;
    if (last != nullptr && id.sequence <= last_sequence) {
      receipts.push_back({id, last->recorded_at,
                          std::min(adjustment.fallback_spent_tokens, last->unrecorded_tokens)});
      continue;
    }
    const Receipt receipt = apply_adjustment(bucket, agent, adjustment);
    charged |= static_cast<bool>(adjustment.charge);
    if (id.sequence == 0) continue;
    buckets_.add_receipt(
        bucket, merge_receipts(adjustment.previous_sequence != 0 ? last : nullptr, receipt));
    receipts.push_back(receipt);
  }
  if (charged && bucket.pool.get_available_tokens() < Tokens() && !bucket.is_recalling())
    recall_leases(bucket, agent.record.incarnation, true);
  buckets_.write_record_if_dirty(bucket);
  // Receipts would accumulate while the store fails. The agent resends until it has one.
  if (committer_.is_failing()) return;
  for (Receipt& receipt : receipts) {
    receipt.recorded_at += shards_[bucket.shard].clock_offset;
    committer_.send_after_commit(agent.link, receipt);
  }
}

Receipt LeaseManager::apply_adjustment(Bucket& bucket, AgentState& agent,
                                       const Adjustment& adjustment) {
  TokenPool& pool = bucket.pool;
  // Fallback spending was allowed under its tier. A charge may name none, so it sets the tier only
  // of an unused bucket, which the report may have opened under the tier of a peek.
  const bool sets_tier = adjustment.fallback_spent_tokens ||
                         (adjustment.charge && pool.is_unused() && !pool.get_leased_capacity());
  if (const TierId tier = bucket.budget_state->get_tier_id(adjustment.tier);
      tier != bucket.tier && sets_tier) {
    buckets_.change_tier(bucket, tier);
    if (!bucket.is_recalling()) recall_leases(bucket, agent.record.incarnation, true);
  }
  Tokens& refundable = agent.refundable_tokens[bucket.id.budget];
  // Fallback spending was allowed, so it consumes the pooled and leased tokens but causes no debt.
  const Tokens fallback_spent =
      std::min(adjustment.fallback_spent_tokens,
               std::max(Tokens(), pool.get_available_tokens() + pool.get_leased_capacity()));
  if (const Tokens spent = fallback_spent + adjustment.charge) {
    pool.spend(spent);
    bucket.debit_write_ahead_tokens(spent);
    bucket.budget_state->counters.fallback_spent_tokens += fallback_spent.to_double();
    refundable = std::min(kMaxSpent, refundable + spent);
  }
  for (const Refund& refund : adjustment.refunds) apply_refund(bucket, refundable, refund);
  return {adjustment.id, bucket.get_time(), adjustment.fallback_spent_tokens - fallback_spent};
}

void LeaseManager::apply_refund(Bucket& bucket, Tokens& refundable, Refund refund) const {
  const ShardOwnership::ShardState& shard = shards_[bucket.shard];
  if (refund.spent_at != kUnknownSpendTime) refund.spent_at -= shard.clock_offset;
  if (bucket.budget_state->was_reset_since(bucket.id.key, refund.spent_at)) return;
  // What an earlier owner granted is not in `refundable`. The shard's clock loses time in a reboot
  // or a handover, so such a grant may be dated a little after `served_since`.
  const bool trusted = refund.spent_at <= shard.served_since + kLeaseTtl &&
                       bucket.pool.has_history_since(refund.spent_at);
  if (!trusted) {
    // The earlier owner may have reset the bucket since.
    if (refund.spent_at < shard.served_since) return;
    refund.tokens = std::min(refund.tokens, refundable);
    refundable -= refund.tokens;
  }
  // The spend may have expired under another tier, and then the refund would undo a later one.
  const Limit& limit = bucket.pool.get_limit();
  double max_per_second = 0;
  Duration min_period = limit.period;
  const Budget& budget = bucket.budget_state->get_budget();
  const auto include_tier = [&](std::string_view tier) {
    const Limit tier_limit =
        resolve_limit(budget, bucket.budget_state->overrides, bucket.id.key, tier);
    max_per_second = std::max(max_per_second, tier_limit.get_rate_per_second());
    min_period = std::min(min_period, tier_limit.period);
  };
  if (!budget.tiers.empty()) include_tier("");
  for (const auto& [tier, spec] : budget.tiers) include_tier(tier);
  if (!bucket.pool.get_traits().has_refill_rate && min_period < limit.period &&
      refund.spent_at + min_period <= bucket.pool.get_clock().now &&
      !bucket.pool.has_history_since(refund.spent_at))
    return;
  bucket.pool.refund(refund, max_per_second);
  bucket.dirty = true;
}

void LeaseManager::drop_adjustments(BudgetState& budget_state, const AgentState& agent,
                                    const BucketReport& report) {
  for (const Adjustment& adjustment : report.adjustments) {
    if (adjustment.has_spending()) {
      const double tokens = (adjustment.charge + adjustment.fallback_spent_tokens).to_double();
      budget_state.counters.dropped_tokens += tokens;
      dropped_spending_ = {dropped_spending_.tokens + tokens, budget_state.get_budget().name};
    }
    if (adjustment.id.sequence != 0)
      outbox_.send(agent.link, Receipt{.id = adjustment.id,
                                       .unrecorded_tokens = adjustment.fallback_spent_tokens});
  }
}

}  // namespace allot::coordinator
