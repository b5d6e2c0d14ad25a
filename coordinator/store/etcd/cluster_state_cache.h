#pragma once

#include <map>

#include "coordinator/store/etcd/etcd_client.h"

namespace allot::coordinator::etcd {

// The decoded keys of the ClusterState at one etcd revision. Not thread-safe.
class ClusterStateCache {
 public:
  // Reads the latest revision.
  explicit ClusterStateCache(EtcdClient& client);

  // Applies a change to any key. Returns whether it affects the ClusterState.
  bool apply_change(const KeyValue& key_value);

  // Throws unless each shard is in exactly one assignment, whose session has a clock.
  [[nodiscard]] ClusterState build_state() const;
  [[nodiscard]] CatalogLogIndex get_head_index() const { return head_index_; }
  // Returns the revision that the constructor read.
  [[nodiscard]] EtcdRevision get_revision() const { return revision_; }

 private:
  const KeyLayout* keys_;
  std::map<MemberSessionId, Time> clocks_;
  std::map<MemberSessionId, std::string> urls_;
  std::map<std::uint64_t, ShardAssignment> assignments_;
  StoreIdentity identity_;
  CatalogLogIndex head_index_ = 0;
  EtcdRevision revision_ = 0;
};

bool is_session_live(const ClusterState& state, MemberSessionId session_id);
std::size_t count_live_sessions(const ClusterState& state);

struct ShardClock {
  MemberSessionId session_id = 0;
  Duration offset{};
  Time min_time;  // A lower bound on the shard's current time.
};
// `state` must come from ClusterStateCache::build_state().
ShardClock get_shard_clock(const ClusterState& state, std::uint32_t shard);

}  // namespace allot::coordinator::etcd
