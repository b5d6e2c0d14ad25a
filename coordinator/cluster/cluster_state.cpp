#include "coordinator/cluster/cluster_state.h"

#include <algorithm>

#include "common/base/invariant.h"

namespace allot::coordinator {
namespace {

std::uint64_t get_min_progress(const ClusterState& state, std::uint64_t CatalogProgress::* field) {
  std::uint64_t minimum = std::numeric_limits<std::uint64_t>::max();
  for (const ShardAssignment& assignment : state.assignments) {
    if (!assignment.shards.empty()) minimum = std::min(minimum, assignment.progress.*field);
  }
  return minimum;
}

}  // namespace

const ShardAssignment* find_assignment(const ClusterState& state, MemberSessionId session_id) {
  const auto found = std::ranges::find(state.assignments, session_id, &ShardAssignment::id);
  return found == state.assignments.end() ? nullptr : &*found;
}

const MemberSession* find_member_session(const ClusterState& state, MemberSessionId session_id) {
  const auto found = std::ranges::find(state.sessions, session_id, &MemberSession::id);
  return found == state.sessions.end() ? nullptr : &*found;
}

bool is_served(const ClusterState& state, const ShardAssignment& assignment) {
  const MemberSession* session = find_member_session(state, assignment.session_id);
  return assignment.id == assignment.session_id && session != nullptr && session->live;
}

ShardSet to_shard_set(const ShardAssignment& assignment) {
  ShardSet shards;
  for (const OwnedShard& owned : assignment.shards) shards |= ShardSet::make_single(owned.shard);
  return shards;
}

HandoverState to_handover_state(const ShardAssignment& assignment) {
  using enum ShardAssignment::State;
  return {.state_lost =
              assignment.state != kReleasedSavedWithLeases && assignment.state != kReleasedSaved,
          .has_leases = assignment.state == kReleasedUnsavedWithLeases ||
                        assignment.state == kReleasedSavedWithLeases};
}

ShardLocation find_shard(const ClusterState& state, std::uint32_t shard) {
  const auto assignment = std::ranges::find_if(
      state.assignments,
      [&](const ShardAssignment& candidate) { return to_shard_set(candidate).contains(shard); });
  invariant(assignment != state.assignments.end(), "a shard has no ShardAssignment");
  return {*assignment, *std::ranges::find(assignment->shards, shard, &OwnedShard::shard)};
}

std::vector<std::string> get_live_urls(const ClusterState& state) {
  std::vector<std::string> urls;
  for (const MemberSession& session : state.sessions) {
    if (session.live) urls.push_back(session.url);
  }
  std::ranges::sort(urls);
  urls.erase(std::ranges::unique(urls).begin(), urls.end());
  urls.resize(std::min(urls.size(), kMaxCoordinators));
  return urls;
}

CatalogLogIndex get_min_prepared_index(const ClusterState& state) {
  return get_min_progress(state, &CatalogProgress::prepared);
}

Generation get_min_swept_generation(const ClusterState& state) {
  return get_min_progress(state, &CatalogProgress::swept);
}

CatalogLogIndex get_min_applied_index(const ClusterState& state) {
  CatalogLogIndex minimum = std::numeric_limits<CatalogLogIndex>::max();
  for (const MemberSession& session : state.sessions) {
    const ShardAssignment* assignment = find_assignment(state, session.id);
    if (session.live)
      minimum = std::min(minimum, assignment != nullptr ? assignment->progress.applied : 0);
  }
  return minimum;
}

}  // namespace allot::coordinator
