#pragma once

#include <functional>

#include "coordinator/store/cluster_store.h"
#include "tests/sim/simulation/event_queue.h"
#include "tests/sim/simulation/fake_store.h"

namespace allot::sim {

// The shared state of a cluster's store. Each call takes effect at once; callers add latency and
// failures.
class FakeClusterStore {
 public:
  using MemberSessionId = coordinator::MemberSessionId;
  using Listener = std::function<void(const coordinator::ClusterEvent&)>;

  FakeClusterStore(EventQueue& events, Random& random);

  struct OpenedSession {
    MemberSessionId session_id = 0;
    Time clock;
    coordinator::Snapshot snapshot;
  };
  // `listener` receives every event after the snapshot, until the session ends.
  OpenedSession begin_session(const std::string& url, Listener listener);
  bool renew_session(MemberSessionId session_id, Time clock);
  void end_session(MemberSessionId session_id);
  [[nodiscard]] bool is_live(MemberSessionId session_id) const {
    return live_sessions_.contains(session_id);
  }

  // The writer's session must be live. The last two return false on a conflict.
  void commit_batch(MemberSessionId session_id, const coordinator::WriteBatch& batch);
  bool append_catalog_update(const coordinator::CatalogUpdate& update);
  bool write_assignment(const coordinator::AssignmentUpdate& update);

  std::vector<coordinator::AgentRecord> read_agents(MemberSessionId session_id) {
    return agent_stores_[session_id].open().agents;
  }
  void read_shard(std::uint32_t shard, coordinator::Store::BucketVisitor visit) const;

  // Serves no request for `duration`, and then extends every session, as a new etcd leader does.
  void lose_quorum(Duration duration);
  [[nodiscard]] bool is_available() const { return events_.get_time() >= unavailable_until_; }
  [[nodiscard]] const coordinator::ClusterState& get_cluster_state() const {
    return cluster_state_;
  }

 private:
  struct LiveSession {
    Time expires_at;
    Listener listener;
  };

  void extend_session(MemberSessionId session_id);
  void put_assignment(coordinator::ShardAssignment assignment);
  void publish_event(std::vector<coordinator::CatalogUpdate> updates = {});

  EventQueue& events_;
  Random& random_;
  Time unavailable_until_;
  coordinator::ClusterState cluster_state_;
  std::uint64_t version_ = 0;
  std::map<MemberSessionId, LiveSession> live_sessions_;
  std::vector<coordinator::CatalogUpdate> catalog_updates_;
  std::map<BudgetId, std::uint64_t> shard_seeds_;
  std::map<MemberSessionId, FakeStore> agent_stores_;
  FakeStore bucket_store_;
};

}  // namespace allot::sim
