#pragma once

#include "common/meter/meter.h"
#include "coordinator/core/bucket/bucket_table.h"

namespace allot::coordinator {

// At this count all previews are cleared, which errs towards denying.
inline constexpr std::size_t kMaxTierPreviews = 65'536;

// Moves a bucket to another tier only when tokens are spent under that tier. Not thread-safe.
class TierSwitcher {
 public:
  TierSwitcher(BucketTable& buckets, std::uint64_t seed)
      : buckets_(buckets), previews_(0, BucketHash{seed}) {}

  // Moves `bucket` to `tier` if one of `request.token_requests` takes tokens there. Otherwise
  // leaves it unchanged, and returns a copy under `tier` from which to build the grant.
  std::optional<Bucket> switch_if_spending(Bucket& bucket, TierId tier,
                                           const BucketReport& request);
  // Undoes the switch once all tokens escrowed for it have been released unspent.
  static void roll_back_if_unspent(Bucket& bucket);

 private:
  Bucket make_preview(const Bucket& bucket, TierId tier);

  BucketTable& buckets_;
  boost::unordered_flat_map<BucketId, TierPreview, BucketHash> previews_;
};

}  // namespace allot::coordinator
