#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include <map>

#include "coordinator/core/bucket/group_committer.h"

namespace allot::coordinator {

inline constexpr std::size_t kMaxAgents = 100'000;  // Including lost agents.

struct AgentState {
  AgentRecord record;
  LinkId link = 0;  // 0 while disconnected.
  std::uint64_t session = 0;
  std::uint64_t last_sequence = 0;
  Time last_received_at;
  // The store lists the agent, so a restart would wait for its leases. Required for a lease.
  bool persisted = false;
  // Shards whose previous owner listed the agent, and whose leases it has not yet reported.
  ShardSet unsynced_shards;
  // It disconnected and a new agent with its name connected, most likely after a restart.
  bool replaced = false;
  // The tokens of each budget that this process granted to the agent, which cap its refunds.
  boost::unordered_flat_map<BudgetId, Tokens> refundable_tokens;
};

// Tracks connected agents, and those that may still hold a lease or a fallback fraction. Not
// thread-safe.
class AgentRegistry {
 public:
  explicit AgentRegistry(GroupCommitter& committer) : committer_(committer) {}

  // Adds the agents that a previous owner of `shards` listed. Writes them to this process's list,
  // unless `is_local_list` says that they were read from it.
  void register_previous_agents(const std::vector<AgentRecord>& records, ShardSet shards,
                                bool is_local_list, Time now);
  // Stops waiting for agents to report on `shards`.
  void release_shards(ShardSet shards);

  AgentState* find(Incarnation incarnation);
  AgentState* find_by_link(LinkId link);
  [[nodiscard]] const std::map<Incarnation, AgentState>& get_agents() const { return agents_; }
  [[nodiscard]] std::size_t get_connected_count() const { return agents_by_link_.size(); }
  [[nodiscard]] std::uint32_t get_fleet_size() const;
  // Returns the shards where an agent may still be spending a previous owner's leases.
  [[nodiscard]] ShardSet get_live_unsynced_shards() const { return live_unsynced_.shards; }
  // Returns the shards where it may hold a fallback fraction or tickets, which outlast leases.
  [[nodiscard]] ShardSet get_unsynced_shards() const { return unsynced_.shards; }
  // Returns the shards on which every agent of the previous owner has reported.
  [[nodiscard]] ShardSet get_synced_shards() const {
    return ShardSet::make_full() - unsynced_.shards - sync_timed_out_shards_ -
           unknown_agent_shards_;
  }
  // Whether the first report of `agent` on `shard` may describe a previous owner's lease.
  [[nodiscard]] bool may_hold_recovered_lease(const AgentState& agent, std::uint32_t shard) const {
    return (agent.unsynced_shards | unknown_agent_shards_).contains(shard);
  }

  // The agent must be disconnected.
  AgentState& connect_agent(const Hello& hello, LinkId link, Time now);
  void mark_synced(AgentState& agent, ShardSet shards);
  void disconnect_agent(AgentState& agent);
  void remove_agent(AgentState& agent);
  void mark_persisted(const std::vector<AgentRecord>& records);

  [[nodiscard]] Time get_deadline() const { return next_scan_at_; }
  // Marks timed-out agents as lost, and erases them later. Returns the links to close.
  std::vector<LinkId> tick(Time now);

 private:
  // The number of unsynced agents of each shard.
  struct UnsyncedCounts {
    std::array<std::int64_t, kShardCount> counts{};
    ShardSet shards;  // Those with a positive count.
    void add(ShardSet shard_set, int delta);
  };

  // Calls `modify`, which may change `unsynced_shards` or `lost_at`, and updates the counts.
  void update_agent(AgentState& agent, std::function_ref<void()> modify);
  void mark_lost(AgentState& agent, Time now);
  void replace_same_name_agent(const std::string& name);

  GroupCommitter& committer_;
  std::map<Incarnation, AgentState> agents_;
  boost::unordered_flat_map<LinkId, AgentState*> agents_by_link_;
  UnsyncedCounts unsynced_;
  UnsyncedCounts live_unsynced_;
  std::size_t replaced_count_ = 0;
  ShardSet sync_timed_out_shards_;
  // A restored store lists no agents, although some may hold leases.
  ShardSet unknown_agent_shards_;
  Time next_scan_at_ = kNever;
};

}  // namespace allot::coordinator
