#include "tests/unit/core/simulator_fixture.h"

namespace allot::sim {
namespace {

using namespace std::chrono_literals;
using agent::CheckError;
using agent::DenyReason;

TEST(Outage, HotBucketKeepsItsRateDistribution) {
  SimulatorFixture fixture(10);
  fixture.put_budget("b", R"({"limit": 1000})");
  std::vector<double> rates(10, 200);
  rates[0] = 3000;
  fixture.run_offered_load({"b"}, rates, 3s);
  fixture.coordinator.kill();
  EXPECT_NEAR(fixture.measure_allowed_rate({"b"}, rates, 5s), 1000, 100);
  const std::vector<double> admitted = fixture.run_offered_load({"b"}, rates, 20s);
  EXPECT_NEAR(admitted[0], 625, 50);
  EXPECT_NEAR(admitted[1], 42, 12);
}

TEST(Outage, ColdBucketGetsEvenFallbackAndIsChargedAfterwards) {
  SimulatorFixture fixture(4);
  fixture.put_budget("b", R"({"limit": 100, "per": "7d", "per_key": true})");
  fixture.block_traffic(0, 2s);
  const Time blocked_at = fixture.get_time();
  const RecordedDecision first = fixture.check(0, {"b", "k"});
  EXPECT_TRUE(first.allowed && first.degraded);
  EXPECT_LE(first.decided_at - blocked_at, 300ms);
  int admitted = 1;
  for (int n = 0; n < 50; ++n) admitted += fixture.check(0, {"b", "k"}).allowed ? 1 : 0;
  EXPECT_EQ(admitted, 25);
  fixture.run_for(4s);
  // The first check's lease request was debited late, on an abandoned connection.
  EXPECT_NEAR(fixture.count_allowed_checks(100, {"b", "k"}), 75, 1);
}

TEST(Outage, ExhaustedKeyGetsNoFallback) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 10, "per": "7d"})");
  EXPECT_EQ(fixture.count_allowed_checks(14, {"b"}), 10);
  fixture.coordinator.kill();
  EXPECT_EQ(fixture.count_allowed_checks(14, {"b"}), 0);
}

TEST(Outage, PermitsInUseCountAgainstFallback) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"kind": "concurrency", "limit": 10, "on_outage": "share"})");
  EXPECT_EQ(fixture.count_allowed_checks(10, {"b"}), 10);
  fixture.coordinator.kill();
  EXPECT_LE(fixture.count_allowed_checks(10, {"b"}), 1);  // Each fallback fraction is rounded up.
}

TEST(Outage, FlappingLinkAddsNoBursts) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 10, "per": "7d"})");
  int admitted = 0;
  for (int flap = 0; flap < 5; ++flap) {
    fixture.block_traffic(0, 2s);
    admitted += fixture.count_allowed_checks(20, {"b"});
    fixture.run_for(10s);
  }
  EXPECT_EQ(admitted, 10);
}

TEST(Outage, PoliciesApplyExceptToTooLargeCosts) {
  SimulatorFixture fixture(1);
  fixture.put_budget("open", R"({"limit": 1, "per": "1h", "on_outage": "allow"})");
  fixture.put_budget("shut", R"({"limit": 1, "per": "1h", "on_outage": "deny"})");
  fixture.coordinator.kill();
  EXPECT_EQ(fixture.count_allowed_checks(5, {"open"}), 5);
  EXPECT_EQ(fixture.check(0, {"shut"}).item_decision.reason, DenyReason::kOutage);
  EXPECT_EQ(fixture.check(0, {.budget = "open", .cost = Tokens(2)}).item_decision.reason,
            DenyReason::kTooLarge);
}

TEST(Outage, LateDebitIsRefunded) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 3, "on_outage": "deny"})");
  fixture.coordinator.pause(600ms);
  EXPECT_EQ(fixture.check(0, {"b"}).item_decision.reason, DenyReason::kOutage);
  fixture.run_for(1s);
  EXPECT_EQ(fixture.count_allowed_checks(5, {"b"}), 3);
}

TEST(Outage, AgentStartedInOutageStartsEmpty) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 10})");
  fixture.coordinator.kill();
  for (SimAgent& process : fixture.agents) process.kill();
  fixture.agents[0].start(true);
  fixture.agents[1].start(false);
  EXPECT_FALSE(fixture.check(0, {"b"}).allowed);
  EXPECT_EQ(fixture.check(1, {"b"}).error, CheckError::kNotReady);
  EXPECT_NEAR(fixture.measure_allowed_rate({"b"}, {100, 0}, 10s), 5, 0.2);
}

TEST(Outage, AgentsReconnectAfterLongOutage) {
  SimulatorFixture fixture(2);
  fixture.coordinator.kill();
  fixture.run_for(1h);
  fixture.coordinator.start();
  fixture.run_for(2s);
  EXPECT_EQ(fixture.coordinator.get_core().get_totals().agent_count, 2U);
}

TEST(Outage, DeadAgentsLeaseIsReclaimedAfterTtl) {
  SimulatorFixture fixture(3);
  fixture.put_budget("b", R"({"limit": 900})");
  fixture.run_offered_load({"b"}, {1000, 1000, 1000}, 2s);
  fixture.agents[0].kill();
  EXPECT_NEAR(fixture.measure_allowed_rate({"b"}, {0, 1000, 1000}, kLeaseTtl), 600, 30);
  fixture.run_offered_load({"b"}, {0, 1000, 1000}, kReportInterval);
  EXPECT_NEAR(fixture.measure_allowed_rate({"b"}, {0, 1000, 1000}, 2s), 900, 30);
}

TEST(Outage, CrashLoopingAgentCountsOnce) {
  SimulatorFixture fixture(2);
  for (int crash = 0; crash < 5; ++crash) {
    fixture.agents[0].kill();
    fixture.run_for(10ms);
    fixture.agents[0].start();
    fixture.run_for(10ms);
  }
  EXPECT_EQ(fixture.agents[0].get_core().get_fleet_size(), 2U);
}

TEST(Restart, CleanRestartsPreserveUsage) {
  for (const char* kind : {"token_bucket", "fixed_window", "sliding_window", "sliding_log"}) {
    SimulatorFixture fixture(2);
    fixture.put_budget("b",
                       std::string(R"({"limit": 1000, "per": "300d", "kind": ")") + kind + "\"}");
    EXPECT_EQ(fixture.count_allowed_checks(200, {"b"}), 200);
    fixture.restart_coordinator(true);
    for (SimAgent& process : fixture.agents) {
      EXPECT_EQ(fixture.count_allowed_checks(100, {"b"}), 100);
      process.stop();
      fixture.run_for(10ms);
      process.start();
      fixture.run_for(10ms);
    }
    EXPECT_EQ(fixture.count_allowed_checks(1000, {"b"}), 600) << kind;
  }
}

TEST(Restart, CrashesNeverRefillAStoredBucket) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 0, "burst": 1000, "on_outage": "deny"})");
  int admitted = 0;
  for (int crash = 0; crash < 10; ++crash) {
    admitted += fixture.count_allowed_checks(150, {"b"});
    fixture.restart_coordinator(false);
  }
  EXPECT_LE(admitted, 1000);
  EXPECT_GE(admitted, 1000 - 10 * 10);  // Each crash may lose a block.
}

TEST(Restart, CrashPreservesColdKeyUsage) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 10, "per": "7d", "per_key": true, "on_outage": "deny"})");
  EXPECT_EQ(fixture.count_allowed_checks(3, {"b", "k"}), 3);
  fixture.restart_coordinator(false);
  EXPECT_EQ(fixture.count_allowed_checks(10, {"b", "k"}), 7);
}

TEST(Restart, NonPersistentBucketStartsEmptyOnlyAfterCrash) {
  for (const bool clean : {true, false}) {
    SimulatorFixture fixture(1);
    fixture.put_budget("b", R"({"limit": 10, "burst": 40, "per_key": true})");
    fixture.restart_coordinator(clean);
    EXPECT_NEAR(fixture.count_allowed_checks(50, {"b", "new"}), clean ? 40 : 2, 1);
  }
}

TEST(Restart, TakeoverWaitsLeaseTtlForMissingAgent) {
  SimulatorFixture fixture(2);
  fixture.agents[1].kill();
  fixture.restart_coordinator(false);
  fixture.run_for(kLeaseTtl - 300ms);
  EXPECT_FALSE(fixture.coordinator.get_core().is_serving());
  fixture.run_for(400ms);
  EXPECT_TRUE(fixture.coordinator.get_core().is_serving());
}

TEST(Restart, PermitsStayInUse) {
  for (const bool clean : {true, false}) {
    SimulatorFixture fixture(2);
    fixture.put_budget("b", R"({"kind": "concurrency", "limit": 3})");
    const RecordedDecision held = fixture.check(0, {"b"});
    fixture.run_for(1min);
    fixture.restart_coordinator(clean);
    EXPECT_EQ(fixture.count_allowed_checks(5, {"b"}), 2);
    fixture.agents[0].settle(held.ticket.value(), {});
    fixture.run_for(kReportInterval);
    EXPECT_EQ(fixture.count_allowed_checks(5, {"b"}), 1);
  }
}

TEST(Restart, DeadAgentDoesNotBlockOtherAgentsPermits) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"kind": "concurrency", "limit": 3})");
  fixture.agents[1].kill();
  const RecordedDecision held = fixture.check(0, {.budget = "b", .cost = Tokens(3)});
  fixture.restart_coordinator(true);
  fixture.agents[0].settle(held.ticket.value(), {});
  fixture.run_for(kReportInterval);
  EXPECT_EQ(fixture.count_allowed_checks(5, {"b"}), 3);
}

TEST(Restart, NewlyPersistentOverrideIsStored) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 1000, "per_key": true})");
  fixture.apply_operation(OverrideDelta{"b", "k", LimitSpec{Tokens(10)}});
  EXPECT_TRUE(fixture.check(0, {.budget = "b", .key = "k", .cost = Tokens(10)}).allowed);
  fixture.put_budget("b", R"({"limit": 10000000, "per": "1h", "burst": 1000, "per_key": true})");
  fixture.restart_coordinator(false);
  EXPECT_EQ(fixture.count_allowed_checks(10, {"b", "k"}), 0);
}

TEST(Restart, NewlyPersistentKeysAreStoredInBatches) {
  constexpr int kKeys = 3000;
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 10, "per": "4s", "per_key": true})");
  ASSERT_EQ(fixture.count_allowed_keys(kKeys, {.budget = "b", .cost = Tokens(10)}), kKeys);
  const auto commits = fixture.coordinator.commit_count;
  fixture.put_budget("b", R"({"limit": 10, "per": "1d", "per_key": true})");
  EXPECT_GT(fixture.coordinator.commit_count, commits + 1);
  fixture.restart_coordinator(false);
  EXPECT_EQ(fixture.count_allowed_keys(kKeys, {.budget = "b", .cost = Tokens(5)}), 0);
}

TEST(Outage, PermitsSettledDuringLongOutageAreReleased) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"kind": "concurrency", "limit": 100})");
  std::vector<RecordedDecision> held(50);
  for (RecordedDecision& reply : held) reply = fixture.check(0, {"b"}, {.ticket_ttl = 2h});
  fixture.block_traffic(0, 11min);
  fixture.run_for(1s);
  for (const RecordedDecision& reply : held) fixture.agents[0].settle(reply.ticket.value(), {});
  fixture.run_for(12min);
  EXPECT_EQ(fixture.coordinator.get_usage("b").remaining, Tokens(100));
}

TEST(Store, FailureBlocksGrantsOfPersistentBuckets) {
  SimulatorFixture fixture(1);
  fixture.put_budget("slow", R"({"limit": 10, "per": "7d", "on_outage": "deny"})");
  fixture.put_budget("fast", R"({"limit": 10, "on_outage": "deny"})");
  fixture.coordinator.store_fails_until = fixture.get_time() + 2s;
  fixture.put_budget("fast", R"({"limit": 99})");
  EXPECT_EQ(fixture.count_allowed_checks(3, {"slow"}), 0);
  EXPECT_EQ(fixture.count_allowed_checks(20, {"fast"}), 10);
  fixture.run_for(3s);
  EXPECT_EQ(fixture.count_allowed_checks(20, {"slow"}), 10);
}

TEST(Store, HungCommitCountsAsFailure) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 10, "per": "7d", "per_key": true, "on_outage": "deny"})");
  fixture.coordinator.store_delay = 1min;
  EXPECT_EQ(fixture.count_allowed_checks(1, {"b", "first"}), 0);
  fixture.run_for(2s);
  EXPECT_TRUE(fixture.coordinator.get_core().is_store_failing());
  EXPECT_EQ(fixture.count_allowed_checks(1, {"b", "second"}), 0);
  EXPECT_EQ(fixture.coordinator.get_core().get_totals().key_count, 1U);
}

TEST(Store, HotPersistentBucketIsWrittenAheadInBlocks) {
  SimulatorFixture fixture(4);
  fixture.put_budget("b", R"({"limit": 100000000, "per": "30d"})");
  fixture.run_offered_load({"b"}, {1000, 1000, 1000, 1000}, 1s);
  const std::uint64_t before = fixture.coordinator.commit_count;
  fixture.run_offered_load({"b"}, {1000, 1000, 1000, 1000}, 10s);
  EXPECT_LE(fixture.coordinator.commit_count - before, 15U);
}

TEST(FaultyCoordinator, GrantAboveLeasedCapacityEndsTheSession) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 1000, "kind": "sliding_log"})");
  fixture.bug_injection.mutate_coordinator_frame = [](CoordinatorFrame& frame) {
    for (Grant& grant : frame.grants) {
      if (grant.lease) grant.lease->increment.tokens = ScaledTokens(__int128{1} << 63U);
    }
  };
  fixture.count_allowed_checks(5, {"b"});
  EXPECT_FALSE(fixture.agents[0].get_core().is_coordinator_up());
}

TEST(FaultyAgent, CannotReleaseMoreThanItLeased) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 0, "burst": 100})");
  EXPECT_TRUE(fixture.check(0, {.budget = "b", .cost = Tokens(99)}).allowed);
  fixture.bug_injection.mutate_agent_frame = [](AgentFrame& frame) {
    for (BucketReport& report : frame.reports) {
      report.released_tokens = kCanonicalScale.to_scaled(Tokens(1000));
      report.adjustments = {{.refunds = {{Tokens(1000), kUnknownSpendTime}}}};
    }
  };
  EXPECT_FALSE(fixture.check(1, {.budget = "b", .cost = Tokens(2)}).allowed);
  EXPECT_EQ(fixture.coordinator.get_usage("b").remaining, Tokens(1));
}

}  // namespace
}  // namespace allot::sim
