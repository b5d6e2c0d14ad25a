#include "coordinator/core/session/agent_registry.h"

#include <algorithm>

namespace allot::coordinator {
namespace {

// Returns when `agent` is marked as lost or, if it already is, erased.
Time get_agent_deadline(const AgentState& agent) {
  if (agent.record.lost_at) return *agent.record.lost_at + add_drift_margin(kFallbackTtl);
  return agent.last_received_at + add_drift_margin(kLeaseTtl);
}

}  // namespace

void AgentRegistry::UnsyncedCounts::add(ShardSet shard_set, int delta) {
  for (const std::uint32_t shard : shard_set) {
    counts[shard] += delta;
    counts[shard] > 0 ? shards |= ShardSet::make_single(shard)
                      : shards -= ShardSet::make_single(shard);
  }
}

void AgentRegistry::update_agent(AgentState& agent, std::function_ref<void()> modify) {
  const auto count = [&](int sign) {
    unsynced_.add(agent.unsynced_shards, sign);
    if (!agent.record.lost_at) live_unsynced_.add(agent.unsynced_shards, sign);
  };
  count(-1);
  modify();
  count(1);
}

void AgentRegistry::register_previous_agents(const std::vector<AgentRecord>& records,
                                             ShardSet shards, bool is_local_list, Time now) {
  if (records.empty()) unknown_agent_shards_ |= shards;
  for (const AgentRecord& record : records) {
    const auto [position, added] = agents_.try_emplace(record.incarnation);
    AgentState& agent = position->second;
    // An agent that is lost here may have been connected to the previous owner, and hold leases.
    const bool is_newer =
        added || (agent.record.lost_at && record.lost_at.value_or(kNever) > *agent.record.lost_at);
    update_agent(agent, [&] {
      if (is_newer) agent.record = record;
      agent.unsynced_shards |= shards;
    });
    if (!record.lost_at) agent.last_received_at = now;
    if (is_local_list) agent.persisted = !record.lost_at;
    if (is_newer && !is_local_list) committer_.write_record(record);
    next_scan_at_ = std::min(next_scan_at_, get_agent_deadline(agent));
  }
}

void AgentRegistry::release_shards(ShardSet shards) {
  sync_timed_out_shards_ -= shards;
  unknown_agent_shards_ -= shards;
  for (auto& [incarnation, agent] : agents_) mark_synced(agent, shards);
}

AgentState* AgentRegistry::find(Incarnation incarnation) {
  const auto found = agents_.find(incarnation);
  return found == agents_.end() ? nullptr : &found->second;
}

AgentState* AgentRegistry::find_by_link(LinkId link) {
  const auto found = agents_by_link_.find(link);
  return found == agents_by_link_.end() ? nullptr : found->second;
}

std::uint32_t AgentRegistry::get_fleet_size() const {
  return static_cast<std::uint32_t>(std::max<std::size_t>(1, agents_.size() - replaced_count_));
}

// Otherwise a crash-looping agent would shrink every agent's fallback fraction.
void AgentRegistry::replace_same_name_agent(const std::string& name) {
  if (agents_.size() == agents_by_link_.size() + replaced_count_) return;
  for (auto& [incarnation, agent] : agents_) {
    if (agent.link != 0 || agent.replaced || agent.record.name != name) continue;
    agent.replaced = true;
    ++replaced_count_;
    return;
  }
}

AgentState& AgentRegistry::connect_agent(const Hello& hello, LinkId link, Time now) {
  if (!agents_.contains(hello.incarnation)) replace_same_name_agent(hello.name);
  AgentState& agent = agents_[hello.incarnation];
  if (std::exchange(agent.replaced, false)) --replaced_count_;
  update_agent(agent, [&] { agent.record = {hello.incarnation, hello.name, hello.version}; });
  agent.link = link;
  agent.session = hello.session;
  agent.last_received_at = now;
  agents_by_link_[link] = &agent;
  if (!agent.persisted) committer_.write_record(agent.record);
  next_scan_at_ = std::min(next_scan_at_, get_agent_deadline(agent));
  return agent;
}

void AgentRegistry::mark_synced(AgentState& agent, ShardSet shards) {
  if (agent.unsynced_shards & shards) update_agent(agent, [&] { agent.unsynced_shards -= shards; });
}

void AgentRegistry::disconnect_agent(AgentState& agent) {
  agents_by_link_.erase(std::exchange(agent.link, 0));
}

void AgentRegistry::remove_agent(AgentState& agent) {
  if (agent.replaced) --replaced_count_;
  mark_synced(agent, ShardSet::make_full());
  disconnect_agent(agent);
  const Incarnation incarnation = agent.record.incarnation;
  committer_.erase_agent(incarnation);
  agents_.erase(incarnation);
}

void AgentRegistry::mark_persisted(const std::vector<AgentRecord>& records) {
  for (const AgentRecord& record : records) {
    AgentState* agent = find(record.incarnation);
    if (agent != nullptr && !committer_.has_pending_write(record.incarnation))
      agent->persisted = !record.lost_at;
  }
}

void AgentRegistry::mark_lost(AgentState& agent, Time now) {
  disconnect_agent(agent);
  update_agent(agent, [&] { agent.record.lost_at = now; });
  agent.persisted = false;
  committer_.write_record(agent.record);
}

std::vector<LinkId> AgentRegistry::tick(Time now) {
  std::vector<LinkId> timed_out_links;
  if (now < next_scan_at_) return timed_out_links;
  Time next = kNever;
  for (auto position = agents_.begin(); position != agents_.end();) {
    AgentState& agent = (position++)->second;
    if (get_agent_deadline(agent) <= now && agent.record.lost_at) {
      sync_timed_out_shards_ |= agent.unsynced_shards;
      remove_agent(agent);
      continue;
    }
    if (get_agent_deadline(agent) <= now) {
      if (agent.link != 0) timed_out_links.push_back(agent.link);
      mark_lost(agent, now);
    }
    next = std::min(next, get_agent_deadline(agent));
  }
  // Each scan visits every agent, so deadlines within kReportInterval share one scan.
  next_scan_at_ = std::max(next, now + kReportInterval);
  return timed_out_links;
}

}  // namespace allot::coordinator
