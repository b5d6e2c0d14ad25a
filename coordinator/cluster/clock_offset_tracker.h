#pragma once

#include <algorithm>
#include <map>

#include "coordinator/cluster/cluster_state.h"

namespace allot::coordinator {

// Bounds the other members' clocks by the times at which their writes are received. An event never
// arrives before its write, so every bound is conservative. Not thread-safe.
class ClockOffsetTracker {
 public:
  explicit ClockOffsetTracker(MemberSessionId local_session_id)
      : local_session_id_(local_session_id) {}

  void apply_cluster_state(const ClusterState& state, bool has_gap, Time now) {
    std::map<MemberSessionId, Observation> previous = std::exchange(observations_, {});
    for (const MemberSession& session : state.sessions) {
      const ShardAssignment* assignment = find_assignment(state, session.id);
      Observation observation{session, assignment != nullptr ? assignment->version : 0, now, now,
                              session.clock - now};
      if (const auto found = previous.find(session.id); found != previous.end()) {
        const Observation& last = found->second;
        const bool wrote =
            last.session.live && (has_gap || session.clock != last.session.clock ||
                                  observation.assignment_version != last.assignment_version);
        if (!wrote) observation.write_received_at = last.write_received_at;
        // A delayed event gives a weaker bound than the previous one.
        const bool renewed = session.clock > last.session.clock;
        const Duration decayed_offset =
            last.clock_offset - (now - last.clock_received_at) / kDriftDivisor;
        observation.clock_offset =
            renewed ? std::max(observation.clock_offset, decayed_offset) : last.clock_offset;
        if (!renewed) observation.clock_received_at = last.clock_received_at;
      }
      observations_[session.id] = std::move(observation);
    }
  }

  // Returns a lower bound on the clock of `session_id` minus the local clock. The session must be
  // in the last ClusterState.
  [[nodiscard]] Duration get_clock_offset(MemberSessionId session_id) const {
    return session_id == local_session_id_ ? Duration() : observations_.at(session_id).clock_offset;
  }
  // Returns when an ended session is certainly past its ownership deadline, however it ended. By
  // then every lease of its shards has expired, including those of earlier owners.
  [[nodiscard]] Time get_session_expiry(MemberSessionId session_id) const {
    return observations_.at(session_id).write_received_at + add_drift_margin(kMemberSessionTtl);
  }

 private:
  struct Observation {
    MemberSession session;
    std::uint64_t assignment_version = 0;
    Time write_received_at;
    Time clock_received_at;
    Duration clock_offset{};
  };

  MemberSessionId local_session_id_;
  std::map<MemberSessionId, Observation> observations_;
};

}  // namespace allot::coordinator
