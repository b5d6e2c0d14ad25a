#pragma once

#include <span>

#include "coordinator/store/etcd/budget_index.h"
#include "coordinator/store/etcd/catalog_log.h"
#include "coordinator/store/etcd/cluster_state_cache.h"
#include "coordinator/store/etcd/periodic_task.h"

namespace allot::coordinator::etcd {

// The store at one etcd revision.
struct InitialSnapshot {
  ClusterStateCache state_cache;
  CatalogUpdate catalog;  // At the minimum prepared index.
  std::vector<CatalogUpdate> pending_updates;
};
InitialSnapshot read_initial_snapshot(EtcdClient& client);

// Converts etcd's history to ClusterEvents, on its own thread. It updates the BudgetIndex before it
// calls the listener.
class ClusterWatcher {
 public:
  // Moves from `snapshot`, except for its catalog.
  ClusterWatcher(EtcdEndpoints& endpoints, InitialSnapshot& snapshot, MemberSessionId session_id,
                 BudgetIndex& budget_index);

  // As ClusterStore::watch_cluster().
  void start_watching(std::function<void(ClusterEvent)> listener);
  // Returns whether it found unreadable data, and so reported the session as ended. Thread-safe.
  [[nodiscard]] bool has_failed() const { return failed_; }

 private:
  void run_watch();
  void resync_state();
  void apply_revision(std::span<const KeyValue> changes);
  void read_next_update(const CatalogLogEntry& entry, std::vector<CatalogUpdate>& updates);
  void notify_listener(ClusterEvent event, EtcdRevision revision);
  void abort_session();

  EtcdClient client_;
  MemberSessionId session_id_;
  BudgetIndex& budget_index_;
  ClusterStateCache state_cache_;
  std::optional<ClusterEvent> initial_event_;
  std::function<void(ClusterEvent)> listener_;
  ClusterState last_notified_state_;
  CatalogLogIndex log_index_;
  EtcdRevision revision_;
  bool needs_resync_ = false;  // etcd has compacted the history since `revision_`.
  std::atomic<bool> failed_ = false;
  std::optional<PeriodicTask> task_;
};

}  // namespace allot::coordinator::etcd
