#include "coordinator/store/etcd/cluster_state_cache.h"

#include <algorithm>
#include <array>

#include "coordinator/store/etcd/values.h"

namespace allot::coordinator::etcd {
namespace {

// Returns whether `key_value` has `prefix`.
bool apply_to_map(auto& map, const std::string& prefix, const KeyValue& key_value, auto decode) {
  if (!key_value.key.starts_with(prefix)) return false;
  const std::uint64_t id = parse_hex(key_value.key, prefix.size());
  if (key_value.deleted) {
    map.erase(id);
  } else {
    map[id] = decode(key_value.value);
  }
  return true;
}

void validate_cluster_state(const ClusterState& state) {
  if (state.assignments.empty()) throw_store_missing();
  std::array<int, kShardCount> owner_counts{};
  for (const ShardAssignment& assignment : state.assignments) {
    if (find_member_session(state, assignment.session_id) == nullptr)
      throw_corrupt_store("a shard assignment's session has no clock");
    for (const OwnedShard& owned : assignment.shards) ++owner_counts[owned.shard];
  }
  if (std::ranges::count(owner_counts, 1) != kShardCount)
    throw_corrupt_store("a shard is not in exactly one assignment");
}

}  // namespace

ClusterStateCache::ClusterStateCache(EtcdClient& client) : keys_(&client.get_keys()) {
  EtcdResponse response = client.read_range({make_prefix_range(keys_->cluster_state)});
  revision_ = response.revision;
  for (const KeyValue& key_value : response.key_values) apply_change(key_value);
}

bool ClusterStateCache::apply_change(const KeyValue& key_value) {
  if (key_value.key == keys_->head && !key_value.deleted) head_index_ = parse_hex(key_value.value);
  if (key_value.key == keys_->identity && !key_value.deleted) {
    identity_ = decode_identity(key_value.value);
    return true;
  }
  return apply_to_map(clocks_, keys_->clocks, key_value, decode_clock) ||
         apply_to_map(urls_, keys_->live_sessions, key_value, std::identity()) ||
         apply_to_map(assignments_, keys_->assignments, key_value, [&](const std::string& bytes) {
           ShardAssignment assignment = decode_assignment(bytes);
           assignment.version = key_value.mod_revision;
           return assignment;
         });
}

ClusterState ClusterStateCache::build_state() const {
  ClusterState state{.identity = identity_};
  for (const auto& [id, clock] : clocks_) {
    const bool live = urls_.contains(id);
    state.sessions.push_back({id, live, live ? urls_.at(id) : "", clock});
  }
  for (const auto& [id, assignment] : assignments_)
    state.assignments.emplace_back(assignment).id = id;
  validate_cluster_state(state);
  return state;
}

bool is_session_live(const ClusterState& state, MemberSessionId session_id) {
  const MemberSession* found = find_member_session(state, session_id);
  return found != nullptr && found->live;
}

std::size_t count_live_sessions(const ClusterState& state) {
  return std::ranges::count_if(state.sessions, &MemberSession::live);
}

ShardClock get_shard_clock(const ClusterState& state, std::uint32_t shard) {
  const auto [assignment, owned] = find_shard(state, shard);
  return {assignment.session_id, owned.clock_offset,
          find_member_session(state, assignment.session_id)->clock + owned.clock_offset};
}

}  // namespace allot::coordinator::etcd
