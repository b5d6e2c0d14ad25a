#include "coordinator/core/shard_migrator.h"

namespace allot::coordinator {

void ShardMigrator::begin_load(const OwnedShard& owned, HandoverState handover, Time now) {
  state_.advance_time(now);
  state_.shards[owned.shard] = {owned.epoch, owned.clock_offset};
  state_.catalog.set_state_lost(ShardSet::make_single(owned.shard), handover.state_lost);
}

void ShardMigrator::start_serving(ShardSet shards, HandoverState handover, Generation swept,
                                  Time now) {
  state_.advance_time(now);
  state_.buckets.restart_sweep(swept, now);
  mark_serving(shards, handover);
  state_.advance_time(now);
}

HandoverState ShardMigrator::stop_serving(ShardSet shards, Time now) {
  state_.advance_time(now);
  const HandoverState handover = get_handover_state(shards);
  if (!handover.state_lost) state_.buckets.persist_shards(shards, state_.clock);
  state_.shards.serving -= shards;
  state_.shards.taking_over -= shards;
  state_.shards.draining -= shards;
  state_.buckets.erase_shards(shards);
  for (const std::uint32_t shard : shards) state_.shards[shard] = {state_.shards[shard].epoch};
  return handover;
}

void ShardMigrator::release_shards(ShardSet shards) {
  state_.registry.release_shards(shards);
  if (!(state_.shards.announced & shards)) return;
  state_.shards.announced -= shards;
  state_.sessions.announce_shards();
}

void ShardMigrator::start_standalone(const Snapshot& snapshot) {
  const ShardSet shards = ShardSet::make_full();
  const bool crashed = !snapshot.clean_shutdown;
  for (ShardOwnership::ShardState& shard : state_.shards.states) shard.epoch = state_.seed;
  state_.registry.register_previous_agents(snapshot.agents, shards, true, state_.clock.now);
  state_.catalog.set_state_lost(shards, crashed);
  mark_serving(shards, {.state_lost = crashed, .has_leases = crashed});
}

void ShardMigrator::mark_serving(ShardSet shards, HandoverState handover) {
  state_.shards.serving |= shards;
  state_.shards.announced |= shards;
  if (handover.has_leases) state_.shards.taking_over |= shards;
  for (const std::uint32_t shard : shards) {
    state_.shards[shard].served_since = state_.clock.now;
    state_.shards[shard].state_lost = handover.state_lost;
    if (handover.state_lost && !handover.has_leases)
      state_.shards[shard].assumed_empty_at = state_.clock.now;
  }
  state_.sessions.announce_shards();
}

ShardSet ShardMigrator::get_recovered_shards() const {
  const ShardOwnership& shards = state_.shards;
  ShardSet recovered = shards.serving;
  for (const std::uint32_t shard : shards.serving) {
    const bool recovering =
        shards.taking_over.contains(shard) || shards.is_recovering(shard, state_.clock.now);
    if (shards[shard].state_lost && recovering) recovered -= ShardSet::make_single(shard);
  }
  return recovered;
}

HandoverState ShardMigrator::get_handover_state(ShardSet shards) {
  return {.state_lost = static_cast<bool>(shards - get_recovered_shards()),
          .has_leases = (shards & state_.shards.taking_over) ||
                        !state_.lease_manager.is_drained(shards, state_.clock)};
}

}  // namespace allot::coordinator
