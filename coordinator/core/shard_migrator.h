#pragma once

#include "coordinator/core/coordinator_state.h"

namespace allot::coordinator {

// Moves shards into and out of one coordinator. Not thread-safe.
// To acquire: register_previous_agents(), begin_load(), Coordinator::restore_bucket() for each
// record, and start_serving(). To release: Coordinator::drain_shards(), stop_serving() and, once
// its writes are committed, release_shards().
class ShardMigrator {
 public:
  explicit ShardMigrator(CoordinatorState& state) : state_(state) {}

  // `agents` is the previous owner's list.
  void register_previous_agents(const std::vector<AgentRecord>& agents, ShardSet shards, Time now) {
    state_.registry.register_previous_agents(agents, shards, false, state_.advance_time(now).now);
  }
  // `owned.epoch` must be higher than every earlier epoch.
  void begin_load(const OwnedShard& owned, HandoverState handover, Time now);
  // `swept` is the previous owner's swept generation.
  void start_serving(ShardSet shards, HandoverState handover, Generation swept, Time now);
  // Serves every shard, as a standalone coordinator that starts from `snapshot`.
  void start_standalone(const Snapshot& snapshot);
  HandoverState stop_serving(ShardSet shards, Time now);
  // Also undoes register_previous_agents().
  void release_shards(ShardSet shards);

  // Returns what the next owner of `shards` would get if their buckets were written now.
  HandoverState get_handover_state(ShardSet shards);
  // Returns the shards that could be handed over without losing bucket state.
  [[nodiscard]] ShardSet get_recovered_shards() const;
  [[nodiscard]] const GroupCommitter& get_committer() const { return state_.committer; }
  void set_coordinators(const std::vector<std::string>& urls) {
    state_.sessions.announce_coordinators(urls);
  }

 private:
  void mark_serving(ShardSet shards, HandoverState handover);

  CoordinatorState& state_;
};

}  // namespace allot::coordinator
