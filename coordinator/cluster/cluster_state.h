#pragma once

#include "coordinator/core/records.h"
#include "coordinator/core/shard_ownership.h"

// The state that the coordinators of a cluster share through their store.
namespace allot::coordinator {

// A session ends this long after its last renewal.
inline constexpr Duration kMemberSessionTtl = std::chrono::seconds(3);
inline constexpr Duration kSessionRenewalInterval = std::chrono::milliseconds(500);
inline constexpr std::size_t kMaxMembers = kMaxCoordinators;

// Random and not 0.
using MemberSessionId = std::uint64_t;

// One coordinator's membership in the cluster. An ended session never resumes, and cannot write.
struct MemberSession {
  MemberSessionId id = 0;
  bool live = false;
  std::string url;  // Set while `live`.
  Time clock;       // Its clock reading before its last renewal.
  bool operator==(const MemberSession&) const = default;
};

// How far the bucket records of some shards have followed the catalog.
struct CatalogProgress {
  CatalogLogIndex prepared = 0;  // They are valid under this update and the previous one.
  CatalogLogIndex applied = 0;
  Generation swept = 0;  // None needs a revision that was already replaced at this generation.
  bool operator==(const CatalogProgress&) const = default;
};

// Shards that one session owns or last owned. Each shard is in exactly one assignment.
struct ShardAssignment {
  enum class State : std::uint8_t {
    kOwned,    // The session serves them, unless it has ended.
    kLeaving,  // Like kOwned, but it acquires no more. Also used while its URL is a duplicate.
    kReleasedUnsavedWithLeases,  // Leases remain, and not all buckets were written.
    kReleasedSavedWithLeases,    // Leases remain, and the bucket records cover them.
    kReleasedSaved,              // No leases remain, and all buckets were written.
    kReleasedUnsaved,            // No leases remain, and not all buckets were written.
  };
  std::uint64_t id = 0;            // Equals `session_id`, unless the shards were released.
  MemberSessionId session_id = 0;  // Its clock and agent list apply to the shards.
  State state = State::kOwned;
  CatalogProgress progress;
  std::vector<OwnedShard> shards;
  std::uint64_t version = 0;  // The store changes it with every write.
  bool operator==(const ShardAssignment&) const = default;
};

// A consistent snapshot. It has every live session, and every session that an assignment names.
struct ClusterState {
  std::vector<MemberSession> sessions;
  std::vector<ShardAssignment> assignments;
  StoreIdentity identity;
  bool operator==(const ClusterState&) const = default;
};

// Returns the minimum `progress.prepared` of the non-empty assignments, which never decreases.
// Catalog updates up to this index may be applied.
CatalogLogIndex get_min_prepared_index(const ClusterState& state);
// Returns the minimum `progress.swept` of the non-empty assignments.
Generation get_min_swept_generation(const ClusterState& state);
// Returns the last catalog update that every live session has applied.
CatalogLogIndex get_min_applied_index(const ClusterState& state);

// Both return null if `session_id` has none.
const MemberSession* find_member_session(const ClusterState& state, MemberSessionId session_id);
const ShardAssignment* find_assignment(const ClusterState& state, MemberSessionId session_id);
// Whether a live session serves `assignment`.
bool is_served(const ClusterState& state, const ShardAssignment& assignment);
ShardSet to_shard_set(const ShardAssignment& assignment);
// `assignment` must be unserved. If its session ended without releasing it, it is acquired only
// after the session's TTL, when its leases have expired too.
HandoverState to_handover_state(const ShardAssignment& assignment);
struct ShardLocation {
  const ShardAssignment& assignment;
  const OwnedShard& owned_shard;
};
ShardLocation find_shard(const ClusterState& state, std::uint32_t shard);
// Returns the URLs of the live sessions, sorted and distinct.
std::vector<std::string> get_live_urls(const ClusterState& state);

// One session's atomic change to the ClusterState.
struct AssignmentUpdate {
  ShardAssignment local;
  std::optional<ShardAssignment> released;  // A new assignment.
  // The remainder of another assignment, whose stored `version` must still match. It is deleted if
  // it has no shards.
  std::optional<ShardAssignment> acquired_from;
};

// One change in the store's history. None is skipped unless `has_gap` is set.
struct ClusterEvent {
  ClusterState state;
  // All since the last event, in order, even if `has_gap` is set.
  std::vector<CatalogUpdate> catalog_updates;
  bool has_gap = false;  // `state` may have changed more than once.
};

}  // namespace allot::coordinator
