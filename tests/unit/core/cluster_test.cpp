#include <gmock/gmock.h>

#include <set>

#include "common/budget/serialization.h"
#include "coordinator/cluster/member.h"
#include "tests/unit/core/simulator_fixture.h"

namespace allot::sim {
namespace {

using namespace std::chrono_literals;
using testing::UnorderedElementsAre;

// Three coordinators and two agents.
class Cluster : public testing::Test, public SimulatorFixture {
 protected:
  Cluster() : SimulatorFixture(2, 1, MemberCount{3}) {}

  std::vector<int> get_shard_counts() {
    std::vector<int> shards;
    for (const auto& process : coordinators) {
      if (process->is_accepting()) shards.push_back(process->get_core().get_shards().size());
    }
    return shards;
  }
  SimCoordinator& get_other_coordinator(const SimCoordinator& process) {
    return *coordinators[&process == coordinators[0].get() ? 1 : 0];
  }
  // Returns the time until a check of `item` is decided by a coordinator.
  Duration measure_time_until_served(const agent::CheckItem& item) {
    const Time start = get_time();
    while (check(0, item, {.peek = true}).degraded && get_time() < start + 20s) run_for(10ms);
    return get_time() - start;
  }
  // Makes `count` checks on each of 40 keys, which cover most shards. Returns the number allowed.
  int count_allowed_on_keys(int count, std::string_view budget) {
    int sum = 0;
    for (int key = 0; key < 40; ++key)
      sum += count_allowed_checks(count, {budget, std::to_string(key)});
    return sum;
  }
  // The result is set when the request completes.
  std::shared_ptr<std::optional<bool>> submit_operation(SimCoordinator& target,
                                                        coordinator::CatalogOperation operation) {
    auto result = std::make_shared<std::optional<bool>>();
    target.submit_operations({std::move(operation)}, [result](bool stored) { *result = stored; });
    return result;
  }
};

TEST_F(Cluster, ShardsRebalanceWhenMembersLeaveAndJoin) {
  EXPECT_THAT(get_shard_counts(), UnorderedElementsAre(21, 21, 22));
  coordinator.stop();
  run_for(100ms);
  EXPECT_THAT(get_shard_counts(), UnorderedElementsAre(32, 32));
  coordinator.start();
  run_for(2s);
  EXPECT_THAT(get_shard_counts(), UnorderedElementsAre(21, 21, 22));
}

TEST_F(Cluster, RollingRestartPreservesUsage) {
  const std::array kinds{"token_bucket", "fixed_window", "sliding_window", "sliding_log"};
  for (const std::string kind : kinds) {
    put_budget(kind, R"({"limit": 5, "per": "366d", "per_key": true, "kind": ")" + kind + "\"}");
    EXPECT_EQ(count_allowed_on_keys(2, kind), 80);
  }
  put_budget("permits", R"({"limit": 3, "kind": "concurrency"})");
  const RecordedDecision held = check(0, {"permits"});
  for (const auto& process : coordinators) {
    process->stop();
    run_for(200ms);
    process->start();
    run_for(2s);
  }
  for (const char* kind : kinds) EXPECT_EQ(count_allowed_on_keys(5, kind), 120) << kind;
  EXPECT_EQ(count_allowed_checks(5, {"permits"}), 2);
  EXPECT_EQ(agents[0].settle(held.ticket.value(), {}), agent::CheckError::kNone);
  run_for(1s);
  EXPECT_EQ(count_allowed_checks(5, {"permits"}), 1);
}

// An agent may receive the new owner's frame before the old owner's.
TEST_F(Cluster, HandoverDegradesNoCheck) {
  put_budget("b", R"({"limit": 1000, "per_key": true, "on_outage": "deny"})");
  for (SimAgent& agent : agents) agent.network_path.downstream.jitter = 30ms;
  events.schedule_after(500ms, [this] { coordinator.stop(); });
  events.schedule_after(1s, [this] { coordinator.start(); });
  std::vector<std::shared_ptr<RecordedDecision>> replies;
  for (int n = 0; n < 4000; ++n) {
    replies.push_back(send_check(n % 2, {{"b", std::to_string(n % 199)}}));
    run_for(1ms);
  }
  for (const auto& reply : replies) ASSERT_TRUE(wait_for_decision(reply).allowed);
  EXPECT_THAT(get_shard_counts(), UnorderedElementsAre(21, 21, 22));
}

TEST_F(Cluster, HandoverWithOutstandingLeasesAffectsOnlyTheirBuckets) {
  put_budget("busy", R"({"limit": 1000, "on_outage": "deny"})");
  put_budget("quiet", R"({"limit": 3, "per": "4s", "per_key": true, "on_outage": "deny"})");
  measure_allowed_rate({"busy"}, {400, 400}, 1s);
  agents[1].kill();
  EXPECT_EQ(count_allowed_on_keys(1, "quiet"), 40);
  get_owner("busy").stop();
  run_for(300ms);
  EXPECT_TRUE(check(0, {.budget = "busy", .cost = Tokens(900)}).degraded);
  EXPECT_EQ(count_allowed_on_keys(3, "quiet"), 80);
  EXPECT_LT(measure_time_until_served({.budget = "busy", .cost = Tokens(900)}), 4s);
}

TEST_F(Cluster, StopAfterCrashDoesNotWaitForDeadAgent) {
  put_budget("b", R"({"limit": 1000, "per_key": true, "on_outage": "deny"})");
  agents[1].kill();
  coordinators[0]->kill();
  run_for(3500ms);
  ASSERT_EQ(count_allowed_on_keys(1, "b"), 40);
  coordinators[1]->stop();
  run_for(300ms);
  EXPECT_EQ(count_allowed_on_keys(1, "b"), 40);
}

TEST_F(Cluster, ManyKeysMigrateInBatches) {
  put_budget("b", R"({"limit": 1, "per": "7d", "per_key": true, "on_outage": "deny"})");
  for (int key = 0; key < 90'000; ++key) {
    send_check(0, {{"b", std::to_string(key)}});
    if (key % 1000 == 0) run_for(10ms);
  }
  run_for(1s);
  std::set<int> held{coordinator.get_core().get_shards().size()};
  for (coordinator.stop(); coordinator.is_alive(); run_for(100us))
    held.insert(coordinator.get_core().get_shards().size());
  EXPECT_GT(held.size(), 2U);
  run_for(100ms);
  EXPECT_THAT(get_shard_counts(), UnorderedElementsAre(32, 32));
  EXPECT_EQ(count_allowed_on_keys(1, "b"), 0);
}

TEST_F(Cluster, AgentStoppingDuringHandoverReportsItsCharges) {
  put_budget("b", R"({"limit": 100, "per": "366d", "kind": "fixed_window"})");
  for (int ms = 0; ms < 16; ++ms) {
    SimCoordinator& leaving = get_owner("b");
    leaving.stop();
    run_for(ms * 1ms);
    agents[0].charge({"b"});
    agents[0].stop();
    run_for(1s);
    leaving.start();
    agents[0].start();
    run_for(3s);
  }
  EXPECT_EQ(get_owner("b").get_usage("b").used, Tokens(16));
}

TEST_F(Cluster, RefundAppliesAfterMigration) {
  for (const std::string kind : {"token_bucket", "fixed_window", "sliding_window", "sliding_log"}) {
    put_budget(kind, R"({"limit": 100, "per": "1d", "per_key": true, "kind": ")" + kind + "\"}");
    const RecordedDecision reserved = check(0, {.budget = kind, .key = "k", .cost = Tokens(60)},
                                            {.reserve = true, .ticket_ttl = 60s});
    for (const auto& process : coordinators) {
      process->stop();
      run_for(230ms);
      process->start();
      run_for(3s);
    }
    settle(0, reserved, 10);
    run_for(1s);
    EXPECT_EQ(get_owner(kind, "k").get_usage(kind, "k").used, Tokens(10)) << kind;
  }
}

TEST_F(Cluster, KilledOwnersShardsAreServedWithinFiveSeconds) {
  put_budget("b", R"({"limit": 10, "per": "7d", "on_outage": "deny"})");
  EXPECT_EQ(count_allowed_checks(3, {"b"}), 3);
  // For any restart delay: the new session cannot know when the old one last wrote.
  for (const Duration restart : {10ms, 1000ms, 2900ms, 3400ms, 6000ms}) {
    SimCoordinator& killed = get_owner("b");
    killed.kill();
    events.schedule_after(restart, [&] { killed.start(); });
    run_for(10ms);
    EXPECT_LT(measure_time_until_served({"b"}), 4500ms) << restart.count();
    run_for(20s);
  }
  EXPECT_EQ(count_allowed_checks(10, {"b"}), 7);
}

TEST_F(Cluster, HotBucketKeepsItsRateDuringFailover) {
  put_budget("b", R"({"limit": 1000})");
  measure_allowed_rate({"b"}, {1500, 500}, 3s);
  get_owner("b").kill();
  EXPECT_NEAR(measure_allowed_rate({"b"}, {1500, 500}, 6s), 1000, 100);
}

TEST_F(Cluster, PausedOwnerGrantsNothingAfterResuming) {
  put_budget("b", R"({"limit": 10, "per": "7d", "on_outage": "deny"})");
  SimCoordinator& paused = get_owner("b");
  paused.pause(5s);
  const auto pending = send_check(0, {{"b"}});
  run_for(4500ms);
  EXPECT_TRUE(pending->degraded);
  EXPECT_EQ(count_allowed_checks(12, {"b"}), 10);
  run_for(20s);
  EXPECT_EQ(count_allowed_checks(12, {"b"}), 0);
  EXPECT_THAT(get_shard_counts(), UnorderedElementsAre(21, 21, 22));
}

TEST_F(Cluster, QuorumLossCausesOutageAndPreservesUsage) {
  put_budget("b", R"({"limit": 5, "per": "7d", "per_key": true, "on_outage": "deny"})");
  EXPECT_EQ(count_allowed_on_keys(2, "b"), 80);
  store.value().lose_quorum(10s);
  run_for(coordinator::kMemberSessionTtl + 10ms);
  EXPECT_FALSE(agents[0].get_core().is_coordinator_up());
  EXPECT_EQ(count_allowed_on_keys(1, "b"), 0);
  run_for(10s);
  EXPECT_EQ(count_allowed_on_keys(5, "b"), 120);
}

TEST_F(Cluster, RefillContinuesAcrossOwners) {
  put_budget("b", R"({"limit": 60, "per": "1m", "on_outage": "deny"})");
  EXPECT_TRUE(check(0, {.budget = "b", .cost = Tokens(60)}).allowed);
  get_owner("b").kill();
  run_for(20'500ms);
  EXPECT_EQ(get_owner("b").get_usage("b").remaining, Tokens(20));
}

TEST_F(Cluster, ConcurrentUpdatesApplyOnAllMembers) {
  std::vector<std::shared_ptr<std::optional<bool>>> outcomes;
  for (int n = 0; n < 30; ++n) {
    const Budget budget = parse_budget_json("b" + std::to_string(n), R"({"limit": 1})");
    outcomes.push_back(submit_operation(*coordinators[n % 3], coordinator::PutBudget{budget}));
  }
  run_for(1s);
  for (const auto& result : outcomes) EXPECT_EQ(*result, true);
  for (const auto& process : coordinators)
    EXPECT_EQ(process->get_core().get_catalog().get_budgets().size(), 30U);
  EXPECT_EQ(agents[1].get_core().get_catalog().get_budgets().size(), 30U);
}

TEST_F(Cluster, UpdateWaitsForNewOwnerAndPreservesUsage) {
  put_budget("b", R"({"limit": 10, "per": "1h", "per_key": true, "on_outage": "deny"})");
  EXPECT_TRUE(check(0, {.budget = "b", .key = "k", .cost = Tokens(10)}).allowed);
  run_for(30min);
  SimCoordinator& killed = get_owner("b", "k");
  killed.kill();
  const auto result = submit_operation(get_other_coordinator(killed),
                                       OverrideDelta{"b", "k", LimitSpec{Tokens(100)}});
  run_for(2s);
  EXPECT_EQ(*result, std::nullopt);
  run_for(3s);
  EXPECT_EQ(*result, true);
  // The half hour before the change refilled at the old rate.
  EXPECT_EQ(get_owner("b", "k").get_usage("b", "k").remaining, Tokens(95));
}

TEST(ClusterUpdate, ManyOverridesPreserveUsageWhileMembersLeave) {
  for (Duration delay = 0us; delay < 6ms; delay += 250us) {
    SimulatorFixture fixture(1, 1, MemberCount{3});
    fixture.put_budget("b", R"({"limit": 1, "per": "7d", "per_key": true})");
    for (int key = 4980; key < 5000; ++key)
      fixture.count_allowed_checks(1, {"b", std::to_string(key)});
    fixture.coordinator.submit_operations({make_overrides(5000)});
    fixture.run_for(delay);
    fixture.coordinators[1]->stop();
    if (delay % 500us == 0us) fixture.coordinators[2]->kill();
    fixture.run_for(5s);
    for (int key = 4980; key < 5000; ++key)
      ASSERT_EQ(fixture.count_allowed_checks(4, {"b", std::to_string(key)}), 2) << delay.count();
  }
}

TEST(Member, AcquiresNoShardsAheadOfItsCatalog) {
  using coordinator::Member;
  const Time now(24h);
  coordinator::Coordinator core({}, 1, {now}, coordinator::Role::kMember);
  Member member(core, 1, 0);
  coordinator::ShardAssignment released{
      .id = 2,
      .session_id = 2,
      .state = coordinator::ShardAssignment::State::kReleasedSaved,
      .progress = {1, 1}};
  for (const std::uint32_t shard : ShardSet::make_full()) released.shards.push_back({shard, 1});
  const coordinator::ClusterState state{{{1, true, "a", now}, {2, false, "", now}},
                                        {released, {1, 1}}};
  // Commits each assignment update. Returns whether the member begins to acquire shards.
  const auto is_acquiring = [&] {
    while (const std::optional<Member::Job> job = member.poll_job(now)) {
      if (std::holds_alternative<Member::ReadAgents>(*job)) return true;
      member.complete_job({{coordinator::WriteResult::Kind::kCommitted}}, now);
    }
    return false;
  };
  member.handle_renewal(now, now);
  member.handle_event({state}, now);
  EXPECT_FALSE(is_acquiring());
  member.handle_event({state, {{.log_index = 1}}}, now);
  EXPECT_TRUE(is_acquiring());
}

TEST(Member, LaterSessionWithSameUrlAcquiresNoShardsUntilEarlierSessionEnds) {
  using coordinator::Member;
  using State = coordinator::ShardAssignment::State;
  Time now(24h);
  coordinator::Coordinator core({}, 1, {now}, coordinator::Role::kMember);
  Member member(core, 1, 0);
  coordinator::ShardAssignment released{.id = 2, .session_id = 2, .state = State::kReleasedSaved};
  for (const std::uint32_t shard : ShardSet::make_full()) released.shards.push_back({shard, 1});
  coordinator::ClusterState state{{{1, true, "a", now}, {2, false, "", now}, {3, true, "a", now}},
                                  {released, {1, 1}}};
  // Commits each assignment update to `state`. Returns whether the member begins to acquire shards.
  const auto is_acquiring = [&] {
    now += 10s;
    member.handle_renewal(now, now);
    member.handle_event({state}, now);
    while (const std::optional<Member::Job> job = member.poll_job(now)) {
      if (std::holds_alternative<Member::ReadAgents>(*job)) return true;
      state.assignments[1] = std::get<coordinator::AssignmentUpdate>(*job).local;
      member.complete_job({{coordinator::WriteResult::Kind::kCommitted}}, now);
      member.handle_event({state}, now);
    }
    return false;
  };
  EXPECT_FALSE(is_acquiring());
  EXPECT_FALSE(is_acquiring()) << "not even shards that have long had no owner";
  EXPECT_EQ(state.assignments[1].state, State::kLeaving);

  state.sessions[2].live = false;
  state.sessions.push_back({4, true, "a", now});
  EXPECT_TRUE(is_acquiring()) << "session 4 joined later, so it is the one that waits";
  EXPECT_EQ(state.assignments[1].state, State::kOwned);
}

TEST(Member, LowerSessionIdWinsUrlTieUnlessOtherSessionOwnsShards) {
  using State = coordinator::ShardAssignment::State;
  // The member is session 5, and its first cluster state includes the other session.
  const auto is_deferring = [](coordinator::MemberSessionId other_session_id, State other_state,
                               bool other_has_shards) {
    const Time now(24h);
    coordinator::Coordinator core({}, 1, {now}, coordinator::Role::kMember);
    coordinator::Member member(core, 5, 0);
    coordinator::ShardAssignment released{.id = 2, .session_id = 2, .state = State::kReleasedSaved};
    coordinator::ShardAssignment other{
        .id = other_session_id, .session_id = other_session_id, .state = other_state};
    for (const std::uint32_t shard : ShardSet::make_full())
      (other_has_shards ? other : released).shards.push_back({shard, 1});
    const coordinator::ClusterState state{
        {{2, false, "", now}, {5, true, "a", now}, {other_session_id, true, "a", now}},
        {released, other}};
    member.handle_event({state}, now);
    return member.has_duplicate_url();
  };
  EXPECT_FALSE(is_deferring(6, State::kLeaving, false));
  EXPECT_TRUE(is_deferring(4, State::kLeaving, false));
  EXPECT_TRUE(is_deferring(6, State::kOwned, false)) << "session 6 may be acquiring shards";
  EXPECT_TRUE(is_deferring(6, State::kOwned, true));
  EXPECT_TRUE(is_deferring(6, State::kLeaving, true));
}

TEST(ClusterUpdate, NewlyPersistentKeysPreserveUsageWhileMembersLeave) {
  constexpr int kKeys = 4000;
  for (Duration delay = 0us; delay < 6ms; delay += 1500us) {
    SimulatorFixture fixture(1, 1, MemberCount{3});
    fixture.put_budget("b", R"({"limit": 10, "per": "4s", "per_key": true, "on_outage": "deny"})");
    ASSERT_EQ(fixture.count_allowed_keys(kKeys, {.budget = "b", .cost = Tokens(10)}), kKeys);
    Budget slow = fixture.coordinator.get_core().get_catalog().find("b")->get_budget();
    slow.period = {.length = 24h, .text = "1d"};
    fixture.coordinator.submit_operations({coordinator::PutBudget{slow}});
    fixture.run_for(delay);
    fixture.coordinators[1]->stop();
    fixture.run_for(1s);
    fixture.coordinators[2]->kill();
    fixture.run_for(10s);
    EXPECT_EQ(fixture.count_allowed_keys(kKeys, {.budget = "b", .cost = Tokens(5)}), 0)
        << delay.count();
    EXPECT_EQ(fixture.count_allowed_checks(1, {"b", "new"}), 1);
  }
}

TEST_F(Cluster, ResetIsNotAcknowledgedIfItsShardMigrated) {
  put_budget("b", R"({"limit": 10, "per": "7d"})");
  EXPECT_EQ(count_allowed_checks(3, {"b"}), 3);
  SimCoordinator& first = get_owner("b");
  const auto committed =
      submit_operation(get_other_coordinator(first), coordinator::ResetBuckets{"b"});
  run_for(1s);
  EXPECT_EQ(*committed, true);
  EXPECT_EQ(first.get_usage("b").remaining, Tokens(10));
  first.kill();
  const auto unknown =
      submit_operation(get_other_coordinator(first), coordinator::ResetBuckets{"b"});
  run_for(5s);
  EXPECT_EQ(*unknown, false);
}

TEST_F(Cluster, MaxKeysIsDividedAmongMembers) {
  put_budget("b", R"({"limit": 1, "per": "7d", "per_key": true, "max_keys": 12})");
  EXPECT_NEAR(count_allowed_on_keys(1, "b"), 13, 1);
}

TEST(MaxKeys, ChargeOnNewKeyIsAcceptedAtTheLimit) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 5, "per": "7d", "per_key": true, "max_keys": 1})");
  EXPECT_TRUE(fixture.check(0, {"b", "first"}).allowed);
  EXPECT_EQ(fixture.agents[0].charge({.budget = "b", .key = "second", .cost = Tokens(3)}),
            agent::CheckError::kNone);
  fixture.run_for(1s);
  EXPECT_EQ(fixture.coordinator.get_usage("b", "second").used, Tokens(3));
  EXPECT_EQ(fixture.check(0, {"b", "third"}).item_decision.reason, agent::DenyReason::kOverloaded);
}

}  // namespace
}  // namespace allot::sim
