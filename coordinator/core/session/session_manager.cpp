#include "coordinator/core/session/session_manager.h"

#include <format>

#include "coordinator/core/coordinator_state.h"

namespace allot::coordinator {
namespace {

constexpr const char* kClusterUnreachableError = "the coordinator is disconnected from its cluster";

}  // namespace

void SessionManager::handle_frame(LinkId link, const AgentFrame& frame) {
  AgentState* agent = state_.registry.find_by_link(link);
  if (agent == nullptr && !links_.contains(link)) return handle_hello(link, frame);
  if (frame.hello || frame.epoch > last_epoch_ || (agent == nullptr && !frame.reports.empty()))
    return reject_link(link, "the frame is unexpected in this link state");
  state_.outbox.get_frame(link)->acknowledged_sequence = frame.sequence;
  state_.publisher.send_next_page(link);
  for (const BudgetCounterDelta& delta : frame.counter_deltas) add_counters(delta);
  if (agent != nullptr) handle_reports(*agent, frame);
  if (frame.shutting_down) end_session(link);
}

void SessionManager::handle_reports(AgentState& agent, const AgentFrame& frame) {
  agent.last_received_at = state_.clock.now;
  agent.last_sequence = frame.sequence;
  // A report on any other shard was sent before the agent knew of its migration, and is resent.
  const ShardSet shards = get_shards_at_epoch(frame.epoch);
  state_.buckets.prefetch_buckets(frame.reports);
  for (const BucketReport& report : frame.reports) {
    if (shards.contains(report.shard) && !handle_report(agent, report))
      return reject_link(agent.link, "a report names the wrong shard or key");
  }
  for (const AdjustmentId& watermark : frame.watermarks) {
    // An earlier process may still have frames in flight for as long as its link is open.
    const AgentState* source = state_.registry.find(watermark.source);
    if (source == nullptr || source == &agent || source->link == 0)
      state_.buckets.erase_receipts(
          state_.buckets.get_receipts().find_below(watermark, state_.shards.serving), state_.clock);
  }
  if (frame.synced) state_.registry.mark_synced(agent, shards);
  if (frame.shutting_down) state_.registry.remove_agent(agent);
}

ShardSet SessionManager::get_shards_at_epoch(Epoch epoch) const {
  ShardSet shards = state_.shards.serving;
  if (epoch == last_epoch_) return shards;
  for (const std::uint32_t shard : state_.shards.serving) {
    if (state_.shards[shard].epoch > epoch) shards -= ShardSet::make_single(shard);
  }
  return shards;
}

std::expected<void, std::string> SessionManager::validate_hello(const Hello& hello) {
  if (hello.protocol_version != kProtocolVersion) {
    return std::unexpected(
        std::format("the agent speaks protocol {} and the coordinator protocol {}",
                    hello.protocol_version, kProtocolVersion));
  }
  if (hello.incarnation == kRecoveredLeaseHolder)
    return std::unexpected("the agent has no incarnation");
  if (state_.clock.now >= state_.shards.deadline) return std::unexpected(kClusterUnreachableError);
  if (hello.is_shard_link && !state_.is_member)
    return std::unexpected("it is not part of a cluster");
  if (hello.is_shard_link != state_.is_member) return {};
  const AgentState* existing = state_.registry.find(hello.incarnation);
  if (existing != nullptr && hello.session <= existing->session)
    return std::unexpected("a later session has begun");
  if (existing == nullptr && state_.registry.get_agents().size() >= kMaxAgents)
    return std::unexpected("there are too many agents");
  return {};
}

void SessionManager::handle_hello(LinkId link, const AgentFrame& frame) {
  if (!frame.hello) return reject_link(link, "the link has no session");
  const Hello& hello = *frame.hello;
  if (const auto valid = validate_hello(hello); !valid) return reject_link(link, valid.error());
  links_.insert(link);
  state_.outbox.open_link(link);
  state_.outbox.get_frame(link)->acknowledged_sequence = frame.sequence;
  state_.outbox.get_frame(link)->hello_ack.emplace();
  if (hello.is_shard_link == state_.is_member) connect_agent(link, hello);
  state_.outbox.get_frame(link)->hello_ack->store_id = state_.store_id;
  if (hello.is_shard_link) return;
  CoordinatorFrame& reply = *state_.outbox.get_frame(link);
  if (state_.is_member) reply.shard_map = {.coordinator_urls = coordinator_urls_};
  reply.hello_ack->replaces_catalog = state_.publisher.add_subscriber(link, hello.catalog_version);
  state_.publisher.send_next_page(link);
}

void SessionManager::connect_agent(LinkId link, const Hello& hello) {
  const AgentState* existing = state_.registry.find(hello.incarnation);
  if (existing != nullptr && existing->link != 0)
    reject_link(existing->link, "a later session has begun");
  const AgentState& agent = state_.registry.connect_agent(hello, link, state_.clock.now);
  state_.outbox.get_frame(link)->hello_ack = {.shards = get_shard_ranges(),
                                              .last_sequence = agent.last_sequence};
}

std::vector<ShardRange> SessionManager::get_shard_ranges() const {
  std::vector<ShardRange> ranges;
  for (const std::uint32_t shard : state_.shards.announced) {
    const Epoch epoch = state_.shards[shard].epoch;
    const bool continues = !ranges.empty() && ranges.back().epoch == epoch &&
                           ranges.back().first + ranges.back().count == shard;
    if (!continues) ranges.push_back({.first = shard, .epoch = epoch});
    ++ranges.back().count;
  }
  return ranges;
}

void SessionManager::announce_shards() {
  const ShardMap map{get_shard_ranges()};
  for (const ShardRange& range : map.shards) last_epoch_ = std::max(last_epoch_, range.epoch);
  for (const LinkId link : links_) {
    if (state_.registry.find_by_link(link) != nullptr)
      state_.outbox.get_frame(link)->shard_map = map;
  }
}

void SessionManager::announce_coordinators(const std::vector<std::string>& urls) {
  if (std::exchange(coordinator_urls_, urls) == urls) return;
  for (const LinkId link : links_) {
    if (state_.registry.find_by_link(link) == nullptr)
      state_.outbox.get_frame(link)->shard_map = {.coordinator_urls = urls};
  }
}

bool SessionManager::handle_report(AgentState& agent, const BucketReport& report) {
  BudgetState* budget_state = state_.catalog.find(report.bucket.budget);
  if (budget_state == nullptr) {
    // The delta that deletes the budget is about to reach the agent.
    state_.outbox.reject_request(agent.link, report, Grant::Status::kUnavailable);
    return true;
  }
  if (report.bucket.key.empty() == budget_state->get_budget().per_key ||
      report.shard != budget_state->get_shard(report.bucket.key)) {
    return false;
  }
  state_.lease_manager.handle_report(*budget_state, agent, report, state_.clock);
  return true;
}

void SessionManager::add_counters(const BudgetCounterDelta& delta) {
  BudgetState* budget_state = state_.catalog.find(delta.budget);
  if (budget_state == nullptr) return;
  budget_state->counters.allowed += static_cast<double>(delta.allowed);
  budget_state->counters.denied += static_cast<double>(delta.denied);
  budget_state->counters.allowed_tokens += static_cast<double>(delta.allowed_tokens);
  budget_state->counters.denied_tokens += static_cast<double>(delta.denied_tokens);
}

void SessionManager::end_session(LinkId link) {
  if (AgentState* agent = state_.registry.find_by_link(link))
    state_.registry.disconnect_agent(*agent);
  state_.publisher.remove_subscriber(link);
  links_.erase(link);
}

void SessionManager::reject_link(LinkId link, std::string reason) {
  end_session(link);
  state_.outbox.reject_link(link, std::move(reason));
}

void SessionManager::handle_disconnect(LinkId link) {
  end_session(link);
  state_.outbox.close_link(link);
}

Time SessionManager::get_deadline() const {
  return links_.empty() ? kNever : state_.shards.deadline;
}

void SessionManager::tick() {
  while (state_.clock.now >= get_deadline()) reject_link(*links_.begin(), kClusterUnreachableError);
}

void SessionManager::flush_frames(std::function_ref<void(LinkId, const CoordinatorFrame&)> send) {
  state_.outbox.flush([&](LinkId link, CoordinatorFrame& frame, bool last) {
    frame.wall_time = state_.clock.get_wall_time();
    frame.fleet_size = state_.registry.get_fleet_size();
    frame.catalog_version =
        last && state_.publisher.is_synced(link) ? state_.publisher.get_version() : 0;
    send(link, frame);
  });
}

}  // namespace allot::coordinator
