#pragma once

#include <algorithm>
#include <map>

#include "coordinator/cluster/cluster_state.h"

namespace allot::coordinator {

// Agents get this long to connect to a new member before any shard is released for it.
inline constexpr Duration kRebalanceDelay = std::chrono::milliseconds(1250);

// Computes how many shards one session should own. Every session derives the same distribution from
// the ClusterState, so there is no leader. Not thread-safe.
class ShardBalancer {
 public:
  explicit ShardBalancer(MemberSessionId local_session_id) : local_session_id_(local_session_id) {}

  void apply_cluster_state(const ClusterState& state, Time now) {
    std::vector<MemberSessionId> members;
    const std::map<std::uint64_t, Time> previous = std::exchange(unowned_assignments_, {});
    for (const ShardAssignment& assignment : state.assignments) {
      if (!assignment.shards.empty() && !is_served(state, assignment))
        unowned_assignments_[assignment.id] =
            previous.contains(assignment.id) ? previous.at(assignment.id) : now;
      if (assignment.state == ShardAssignment::State::kOwned && is_served(state, assignment))
        members.push_back(assignment.session_id);
    }
    std::ranges::sort(members);
    if (!std::ranges::includes(members_, members)) rebalance_at_ = now + kRebalanceDelay;
    members_ = std::move(members);
    const auto index = std::ranges::find(members_, local_session_id_) - members_.begin();
    const auto count = std::ssize(members_);
    target_shard_count_ =
        index == count
            ? 0
            : static_cast<int>(kShardCount / count + (index < kShardCount % count ? 1 : 0));
  }

  // Returns 0 unless the ClusterState has this session's assignment in state kOwned.
  [[nodiscard]] int get_target_shard_count() const { return target_shard_count_; }
  // Whether any other session accepts shards.
  [[nodiscard]] bool has_other_members() const {
    return std::ssize(members_) > (target_shard_count_ > 0 ? 1 : 0);
  }
  // Returns when the agents have had time to connect to every member.
  [[nodiscard]] Time get_rebalance_time() const { return rebalance_at_; }

  // Maps the id of each non-empty, unserved assignment to the time when it was first seen so.
  [[nodiscard]] const std::map<std::uint64_t, Time>& get_unowned_assignments() const {
    return unowned_assignments_;
  }

 private:
  MemberSessionId local_session_id_;
  std::vector<MemberSessionId> members_;
  int target_shard_count_ = 0;
  Time rebalance_at_;
  std::map<std::uint64_t, Time> unowned_assignments_;
};

}  // namespace allot::coordinator
