#pragma once

#include <expected>
#include <set>

#include "coordinator/core/session/agent_registry.h"

namespace allot::coordinator {

struct CoordinatorState;

// The coordinator's end of each link: it handles the handshake, announces the shard map and
// dispatches reports. A standalone coordinator has one link per agent. A cluster member has a shard
// link per agent, and a catalog link with some agents. Not thread-safe.
class SessionManager {
 public:
  explicit SessionManager(CoordinatorState& state) : state_(state) {}

  void handle_frame(LinkId link, const AgentFrame& frame);
  void handle_disconnect(LinkId link);
  void reject_link(LinkId link, std::string reason);
  void flush_frames(std::function_ref<void(LinkId, const CoordinatorFrame&)> send);

  // Notify the agents of a change to the announced shards or to the cluster's members.
  void announce_shards();
  void announce_coordinators(const std::vector<std::string>& urls);
  // Closes every link after the ownership deadline, so that the agents see an outage.
  void tick();
  [[nodiscard]] Time get_deadline() const;

 private:
  void handle_hello(LinkId link, const AgentFrame& frame);
  std::expected<void, std::string> validate_hello(const Hello& hello);
  void connect_agent(LinkId link, const Hello& hello);
  void handle_reports(AgentState& agent, const AgentFrame& frame);
  void add_counters(const BudgetCounterDelta& delta);
  // Returns false if `report` has an invalid key or shard.
  bool handle_report(AgentState& agent, const BucketReport& report);
  // Returns the served shards that were announced at or before `epoch`.
  [[nodiscard]] ShardSet get_shards_at_epoch(Epoch epoch) const;
  [[nodiscard]] std::vector<ShardRange> get_shard_ranges() const;
  void end_session(LinkId link);

  CoordinatorState& state_;

  std::set<LinkId> links_;  // Links whose hello was accepted.
  std::vector<std::string> coordinator_urls_;
  Epoch last_epoch_ = 0;  // The highest announced.
};

}  // namespace allot::coordinator
