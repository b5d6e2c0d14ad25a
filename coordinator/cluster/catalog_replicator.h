#pragma once

#include <deque>

#include "coordinator/cluster/cluster_state.h"
#include "coordinator/core/coordinator.h"

namespace allot::coordinator {

// The result of a store write or of a proposed catalog update.
struct WriteResult {
  enum class Kind : std::uint8_t {
    kCommitted,  // Every coordinator has applied it.
    kConflict,   // Another update was committed first, so this one must be validated again.
    kFailed,
    kUnknown,  // It may have been committed, or may still be.
  };
  Kind kind = Kind::kCommitted;
  std::string error_message;
};

// Keeps one member's catalog in sync with the cluster's. An update is committed first. Each owner
// then writes the affected buckets, and once all have, every member applies it. So a new owner
// never reads a record under a limit that it was not written for. The next update waits until all
// members have applied this one. Not thread-safe.
class CatalogReplicator {
 public:
  CatalogReplicator(Coordinator& core, CatalogLogIndex applied)
      : core_(core),
        updater_(core.get_updater()),
        started_index_(applied),
        applied_index_(applied) {}

  void enqueue_updates(std::vector<CatalogUpdate> updates);
  // Prepares and applies the queued updates, as far as the progress in `state` allows.
  void apply_updates(const ClusterState& state, bool is_replay, Time now);
  [[nodiscard]] CatalogProgress get_progress() const;

  [[nodiscard]] bool can_propose(const ClusterState& state) const;
  // Returns the update to commit. `clock_offset` is shard 0's clock minus the core's.
  CatalogUpdate propose_update(std::vector<CatalogOperation> operations, const ClusterState& state,
                               Duration clock_offset, Time now);
  void handle_write_result(WriteResult result);
  // Returns the result of the last proposed update, once.
  std::optional<WriteResult> take_result(const ClusterState& state);
  // Discards the result of the proposed update.
  void abandon_update() { local_update_.reset(); }

 private:
  struct LocalUpdate {
    CatalogLogIndex log_index = 0;
    std::optional<WriteResult> write_result;
    // A reset is applied in its owner's memory, and is lost if the shard migrates meanwhile.
    std::vector<std::pair<std::uint32_t, std::optional<Epoch>>> reset_owners;
  };

  const Coordinator& core_;
  CatalogUpdater& updater_;
  std::deque<CatalogUpdate> pending_updates_;
  CatalogLogIndex started_index_;  // The last update passed to `updater_`.
  bool applying_ = false;
  CatalogLogIndex applied_index_;
  CatalogLogIndex conflict_index_ = 0;
  std::optional<LocalUpdate> local_update_;
};

}  // namespace allot::coordinator
