#pragma once

#include <array>
#include <optional>
#include <vector>

#include "common/wire/messages.h"
#include "common/wire/shard.h"

namespace allot::coordinator {

struct OwnedShard {
  std::uint32_t shard = 0;
  Epoch epoch = 0;
  Duration clock_offset{};  // The shard's clock minus its session's.
  bool operator==(const OwnedShard&) const = default;
};

// The state in which a shard's previous owner left it.
struct HandoverState {
  bool state_lost = false;  // The store lacks the spending of non-persistent buckets.
  bool has_leases = false;  // Agents may still be spending its leases.
};

// The shards that this coordinator owns, and until when. A standalone one always owns them all.
struct ShardOwnership {
  struct ShardState {
    Epoch epoch = 0;
    // The shard's clock, which dates its records and grants, minus the core's. That clock passes
    // from owner to owner, so it never runs faster than real time.
    Duration clock_offset{};
    // If set, buckets with no record count as empty when the takeover ends.
    bool state_lost = false;
    std::optional<Time> assumed_empty_at;
    Time served_since;
    std::vector<BucketId> recovered_buckets;  // Buckets with a previous owner's leases.
  };

  ShardState& operator[](std::uint32_t shard) { return states[shard]; }
  const ShardState& operator[](std::uint32_t shard) const { return states[shard]; }
  // Lasts 2 * kLeaseTtl, because spending takes two periods to leave a sliding window.
  [[nodiscard]] bool is_recovering(std::uint32_t shard, Time now) const {
    const std::optional<Time>& drained = states[shard].assumed_empty_at;
    return drained && now < *drained + 2 * kLeaseTtl;
  }

  std::array<ShardState, kShardCount> states;
  ShardSet serving;    // Reports on other shards are ignored.
  ShardSet announced;  // As sent to agents. Includes a closed shard until it is committed.
  // During a takeover, buckets that may have a previous owner's leases are unavailable.
  ShardSet taking_over;
  ShardSet draining;
  // The ownership deadline. Nothing is granted after it, and no lease outlasts it.
  Time deadline = kNever;
};

}  // namespace allot::coordinator
