#include "coordinator/core/lease/tier_switcher.h"

#include <algorithm>

namespace allot::coordinator {

Bucket TierSwitcher::make_preview(const Bucket& bucket, TierId tier) {
  const TokenPool& pool = bucket.pool;
  Bucket preview{bucket.id, bucket.budget_state, bucket.shard, bucket.tier, pool};
  if (!pool.is_leased() && pool.get_meter_state().spent) {
    if (previews_.size() >= kMaxTierPreviews) previews_.clear();
    const Limit limit = bucket.budget_state->get_limit(bucket.id.key, tier);
    preview.pool.assign_meter_state(
        limit, previews_[bucket.id].update(pool.get_limit(), pool.get_meter_state(), limit,
                                           pool.get_clock(), kFullRate));
  }
  buckets_.change_tier(preview, tier);
  return preview;
}

std::optional<Bucket> TierSwitcher::switch_if_spending(Bucket& bucket, TierId tier,
                                                       const BucketReport& request) {
  Bucket preview = make_preview(bucket, tier);
  const auto takes_tokens =
      [available = preview.pool.get_available_tokens()](const TokenRequest& token_request) {
        return token_request.mode != TokenRequest::Mode::kPeek &&
               token_request.cost + token_request.min_remaining <= available;
      };
  if (std::ranges::none_of(request.token_requests, takes_tokens)) return preview;
  previews_.erase(bucket.id);
  TokenPool& pool = bucket.pool;
  bucket.tier_rollback.reset();
  if (!pool.is_leased() && pool.get_meter_state().spent) {
    bucket.tier_rollback = std::make_unique<Bucket::TierRollback>(
        bucket.tier, pool.get_limit(), pool.get_meter_state(), preview.pool.get_change_count());
  }
  pool = std::move(preview.pool);
  bucket.tier = tier;
  bucket.dirty = true;
  return std::nullopt;
}

void TierSwitcher::roll_back_if_unspent(Bucket& bucket) {
  if (!bucket.tier_rollback) return;
  Bucket::TierRollback& rollback = *bucket.tier_rollback;
  if (rollback.change_count == bucket.pool.get_change_count()) {
    if (bucket.pool.is_leased()) return;
    bucket.pool.assign_meter_state(rollback.limit, std::move(rollback.meter_state));
    bucket.tier = rollback.tier;
    bucket.dirty = true;
  }
  bucket.tier_rollback.reset();
}

}  // namespace allot::coordinator
