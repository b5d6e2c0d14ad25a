#include <gmock/gmock.h>

#include <numeric>

#include "tests/unit/core/simulator_fixture.h"

namespace allot::sim {
namespace {

using namespace std::chrono_literals;
using agent::CheckError;
using agent::DenyReason;
using testing::Each;
using testing::Gt;

TEST(Lease, SequentialChecksAdmitExactlyTheBurst) {
  for (const int burst : {1, 10, 137, 5000}) {
    for (const std::size_t agents : {1, 3, 20}) {
      SimulatorFixture fixture(agents);
      fixture.put_budget("b", R"({"limit": 0, "burst": )" + std::to_string(burst) + "}");
      EXPECT_EQ(fixture.count_allowed_checks(burst, {"b"}), burst) << agents;
      EXPECT_EQ(fixture.count_allowed_checks(50, {"b"}), 0) << agents;
    }
  }
}

// Two items on one bucket make the same acquisition as one item, but never take the fast path.
TEST(Lease, FastPathMatchesSlowPath) {
  const auto collect_decisions = [](const char* budget,
                                    const std::vector<agent::CheckItem>& items) {
    SimulatorFixture fixture(2);
    fixture.put_budget("b", budget);
    std::vector<std::tuple<bool, bool, Tokens, Duration, Time>> all;
    for (int n = 0; n < 6000; ++n) {
      if (n == 4000) fixture.block_traffic(0, 7s);
      const RecordedDecision reply =
          fixture.wait_for_decision(fixture.send_check(n % 3 / 2, items));
      all.emplace_back(reply.allowed, reply.degraded, reply.item_decision.remaining,
                       reply.item_decision.time_until_full, reply.decided_at);
      fixture.run_for(n < 2000 ? 1ms : 4ms);
    }
    return all;
  };
  for (const char* budget : {R"({"limit": 1000})", R"({"limit": 1000, "kind": "fixed_window"})",
                             R"({"limit": 9000, "on_outage": "deny", "shadow": true})"}) {
    EXPECT_TRUE(collect_decisions(budget, {{.budget = "b", .cost = Tokens(2)}}) ==
                collect_decisions(budget, {{"b"}, {"b"}}))
        << budget;
  }
}

TEST(Lease, HandleIsInvalidAfterLeaseExpiryOrEviction) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 100000, "per_key": true})");
  agent::Agent& core = fixture.agents[0].get_core();
  const auto make_hot_handle = [&](std::string_view key) {
    fixture.run_offered_load({"b", key}, {1000}, 1s);
    return core.find({"b", key});
  };
  agent::FastPathResult spent;
  const auto try_spend = [&](const agent::BucketHandle& handle, Time now = {}) {
    return core.try_spend(handle, Tokens(1), now, spent);
  };
  EXPECT_FALSE(try_spend(core.find({"b", "alice"})));
  const agent::BucketHandle alice = make_hot_handle("alice");
  EXPECT_TRUE(try_spend(alice));
  EXPECT_EQ(spent.limit, Tokens(100'000));

  fixture.run_for(10s);
  const agent::BucketHandle bob = make_hot_handle("bob");
  ASSERT_EQ(bob.index, alice.index);
  EXPECT_FALSE(try_spend(alice));
  EXPECT_TRUE(try_spend(bob));
  EXPECT_FALSE(try_spend(bob, Time(std::chrono::years(100))));
}

TEST(Lease, BatchedChecksAdmitExactlyTheBurst) {
  const std::array budgets{R"({"limit": 0, "burst": 1000})",
                           R"({"limit": 1000, "per": "7d", "kind": "sliding_log"})",
                           R"({"limit": 1000, "kind": "concurrency"})"};
  for (std::uint64_t seed = 0; seed < 100 * budgets.size(); ++seed) {
    SimulatorFixture fixture(3, seed);
    fixture.put_budget("b", budgets[seed % budgets.size()]);
    std::vector<std::shared_ptr<RecordedDecision>> replies;
    while (replies.size() < 1000) {
      const std::size_t agent = fixture.random.next_bits() % 3;
      for (int n = 0; n < 50; ++n) replies.push_back(fixture.send_check(agent, {{"b"}}));
      fixture.run_for(fixture.random.next_in_range(0ms, 3ms));
    }
    fixture.run_for(1s);
    EXPECT_EQ(std::ranges::count_if(replies, [](const auto& reply) { return reply->allowed; }),
              1000)
        << seed;
  }
}

TEST(Lease, RemainingIsExactWithOneAgentAndCloseWithSeveral) {
  for (const auto& [agents, error] : {std::pair(1, 0), std::pair(3, 130)}) {
    SimulatorFixture fixture(agents);
    fixture.put_budget("b", R"({"limit": 1000, "per": "7d"})");
    for (int n = 1; n <= 1000; ++n) {
      ASSERT_NEAR(fixture.check(n % agents, {"b"}).item_decision.remaining.to_double(), 1000 - n,
                  error)
          << n;
      fixture.run_for(300us);
    }
  }
}

TEST(Lease, CostAboveAnyLeaseIsAllowedIfFleetHasTokens) {
  SimulatorFixture fixture(10);
  fixture.put_budget("b", R"({"limit": 0, "burst": 2000000})");
  EXPECT_EQ(fixture.count_allowed_checks(1000, {.budget = "b", .cost = Tokens(1000)}), 1000);
  EXPECT_FALSE(fixture.check(0, {.budget = "b", .cost = Tokens(1'000'001)}).allowed);
  EXPECT_EQ(fixture.count_allowed_checks(100, {"b"}), 100);
  EXPECT_TRUE(fixture.check(0, {.budget = "b", .cost = Tokens(999'900)}).allowed);
}

TEST(Lease, DenialSpendsNothing) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 10, "per": "1h"})");
  EXPECT_TRUE(fixture.check(0, {.budget = "b", .cost = Tokens(8)}).allowed);
  const RecordedDecision short_of_three = fixture.check(1, {.budget = "b", .cost = Tokens(5)});
  EXPECT_EQ(short_of_three.item_decision.reason, DenyReason::kExhausted);
  EXPECT_NEAR(to_seconds(short_of_three.item_decision.retry_after), 1080, 1);
  EXPECT_EQ(fixture.check(0, {.budget = "b", .cost = Tokens(1'000'000)}).item_decision.reason,
            DenyReason::kTooLarge);
  EXPECT_TRUE(fixture.check(1, {.budget = "b", .cost = Tokens(2)}).allowed);
}

TEST(Lease, MaxLimitIsEnforcedExactly) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 1000000000000000, "per": "366d"})");
  EXPECT_EQ(fixture.count_allowed_checks(1100, {.budget = "b", .cost = kMaxTokens / 1000}), 1000);
}

TEST(Lease, RetryAfterIsSufficientUnderOverload) {
  const std::array budgets{R"({"limit": 1000})",
                           R"({"limit": 10})",
                           R"({"limit": 100, "burst": 5})",
                           R"({"limit": 50, "per": "1m"})",
                           R"({"limit": 300, "kind": "fixed_window", "per": "2s"})",
                           R"({"limit": 300, "kind": "sliding_window", "per": "2s"})",
                           R"({"limit": 300, "kind": "sliding_log", "per": "2s"})"};
  for (std::uint64_t seed = 0; seed < 40 * budgets.size(); ++seed) {
    SimulatorFixture fixture(3, seed);
    fixture.put_budget("b", budgets[seed % budgets.size()]);
    fixture.run_offered_load({"b"}, {2000, 500, 20}, fixture.random.next_in_range(1s, 2s));
    const std::size_t agent = fixture.random.next_bits() % 3;
    const agent::CheckItem item{.budget = "b", .cost = Tokens(fixture.random.next_in_range(1, 5))};
    RecordedDecision reply = fixture.check(agent, item);
    while (reply.allowed) reply = fixture.check(agent, item);
    fixture.events.run_until(reply.decided_at + reply.item_decision.retry_after);
    EXPECT_TRUE(fixture.check(agent, item).allowed)
        << "seed " << seed << ", retry_after " << reply.item_decision.retry_after.count();
  }
}

TEST(Lease, RetryAfterIsSufficientAfterFewChecks) {
  for (const char* kind : {"token_bucket", "fixed_window", "sliding_window", "sliding_log"}) {
    for (std::uint64_t seed = 0; seed < 200; ++seed) {
      SimulatorFixture fixture(2, seed);
      const std::int64_t cost = seed % 2 == 0 ? 1 : 50;
      const std::string limit = std::to_string(cost * fixture.random.next_in_range(1, 12));
      fixture.put_budget("b",
                         std::string(R"({"kind": ")") + kind + R"(", "limit": )" + limit + "}");
      const agent::CheckItem item{.budget = "b", .cost = Tokens(cost)};
      const std::size_t agent = fixture.random.next_bits() % 2;
      while (fixture.check(0, item).allowed)
        fixture.run_for(fixture.random.next_in_range(100us, 5ms));
      for (int retry = 0; retry < 3; ++retry) {
        RecordedDecision reply = fixture.check(agent, item);
        while (reply.allowed) reply = fixture.check(agent, item);
        EXPECT_LE(reply.item_decision.retry_after, 2500ms);
        fixture.events.run_until(reply.decided_at + reply.item_decision.retry_after);
        const bool elsewhere = retry == 0 &&
                               reply.item_decision.retry_after >= kReportInterval / 2 &&
                               fixture.random.next_bool(0.5);
        EXPECT_TRUE(fixture.check(elsewhere ? 1 - agent : agent, item).allowed)
            << kind << ", seed " << seed;
      }
    }
  }
}

TEST(Lease, LimitBelowAgentCountStarvesNoAgent) {
  SimulatorFixture fixture(20);
  fixture.put_budget("b", R"({"limit": 2})");
  const std::vector<double> admitted =
      fixture.run_offered_load({"b"}, std::vector<double>(20, 50), 60s);
  EXPECT_THAT(admitted, Each(Gt(0)));
  EXPECT_NEAR(std::accumulate(admitted.begin(), admitted.end(), 0.0), 2, 0.05);
}

TEST(Lease, OverloadedBurstOfOneKeepsHighUtilization) {
  for (const double each : {20.0, 1000.0}) {
    SimulatorFixture fixture(3);
    fixture.put_budget("b", R"({"limit": 10, "burst": 1})");
    // A central bucket also loses the time until the next check comes.
    const double central = 1 / (0.1 + 1 / (3 * each));
    EXPECT_GE(fixture.measure_allowed_rate({"b"}, {each, each, each}, 30s), 0.95 * central) << each;
  }
}

TEST(Lease, HottestAgentIsNotStarved) {
  SimulatorFixture fixture(4);
  fixture.put_budget("b", R"({"limit": 1000})");
  fixture.run_offered_load({"b"}, {700, 50, 50, 50}, 10s);
  for (SimAgent& process : fixture.agents) {
    EXPECT_EQ(process.get_core().get_catalog().find("b")->counters.denied[static_cast<int>(
                  DenyReason::kExhausted)],
              0U);
  }
}

TEST(Lease, RateIsReallocatedWithin300Ms) {
  for (std::uint64_t seed = 1; seed <= 20; ++seed) {
    SimulatorFixture fixture(3, seed);
    fixture.put_budget("b", R"({"limit": 1000})");
    fixture.run_offered_load({"b"}, {3000, 10, 0}, fixture.random.next_in_range(2s, 3s));
    const std::size_t to = 1 + seed % 2;
    std::vector<double> rates{seed % 4 < 2 ? 0.0 : 10.0, 0, 0};
    rates[to] = 3000;
    fixture.run_offered_load({"b"}, rates, 300ms);
    const auto holders = fixture.coordinator.get_usage("b").holders;
    const auto holder = std::ranges::find(holders, "agent" + std::to_string(to),
                                          &coordinator::Usage::Holder::agent);
    ASSERT_NE(holder, holders.end());
    EXPECT_GE(holder->per_second, 950) << "seed " << seed;
  }
}

TEST(Lease, LeaseRequestRateIsIndependentOfCheckRate) {
  for (const auto& [each, limit] : {std::pair(500.0, "1000"), std::pair(50'000.0, "1000"),
                                    std::pair(20'000.0, "1000000000000")}) {
    SimulatorFixture fixture(4);
    fixture.put_budget("b", std::string(R"({"limit": )") + limit + "}");
    fixture.run_offered_load({"b"}, std::vector<double>(4, each), 2s);
    const std::uint64_t before = fixture.count_lease_requests();
    fixture.run_offered_load({"b"}, std::vector<double>(4, each), 2s);
    EXPECT_LE(fixture.count_lease_requests() - before, 4 * 2 * 6U);
  }
}

TEST(Lease, ColdKeyTakesOneRequestAndNoLease) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 500, "per": "1h", "per_key": true})");
  EXPECT_TRUE(fixture.check(0, {"b", "k"}).allowed);
  EXPECT_EQ(fixture.count_lease_requests(), 1U);
  EXPECT_TRUE(fixture.coordinator.get_usage("b", "k").holders.empty());
}

TEST(Lease, IdleTokensAreReleased) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 10000})");
  EXPECT_EQ(fixture.count_allowed_checks(500, {"b"}), 500);
  EXPECT_GT(fixture.coordinator.get_usage("b").leased, Tokens());
  fixture.run_for(kReportInterval);
  const coordinator::Usage usage = fixture.coordinator.get_usage("b");
  EXPECT_TRUE(usage.holders.empty());
  EXPECT_EQ(usage.remaining, Tokens(9500));
}

TEST(Keys, IdleKeysAreEvictedUnlessSpent) {
  SimulatorFixture fixture(1);
  fixture.put_budget("fast", R"({"limit": 10, "per_key": true})");
  fixture.put_budget("once", R"({"limit": 0, "burst": 1, "per_key": true})");
  EXPECT_TRUE(fixture.check(0, {"once", "k"}).allowed);
  for (int n = 0; n < 5000; ++n) fixture.send_check(0, {{"fast", std::to_string(n)}});
  fixture.run_for(10ms);
  EXPECT_EQ(fixture.coordinator.get_core().get_totals().key_count, 5001U);
  fixture.run_for(5s);
  EXPECT_EQ(fixture.agents[0].get_core().get_sizes().bucket_count, 0U);
  EXPECT_EQ(fixture.coordinator.get_core().get_totals().key_count, 1U);
  EXPECT_FALSE(fixture.check(0, {"once", "k"}).allowed);
}

TEST(Keys, DoNotCollideAcrossBudgets) {
  SimulatorFixture fixture(1);
  for (const char* name : {"x:y", "x"})
    fixture.put_budget(name, R"({"limit": 1, "per": "1h", "per_key": true})");
  EXPECT_TRUE(fixture.check(0, {"x:y", "z"}).allowed);
  EXPECT_TRUE(fixture.check(0, {"x", "y:z"}).allowed);
}

TEST(Keys, MaxKeysDeniesOnlyNewKeysOfItsBudget) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 2, "per": "1h", "per_key": true, "max_keys": 2})");
  fixture.put_budget("other", R"({"limit": 2, "per": "1h", "per_key": true})");
  EXPECT_TRUE(fixture.check(0, {"b", "1"}).allowed && fixture.check(0, {"b", "2"}).allowed);
  EXPECT_EQ(fixture.check(0, {"b", "3"}).item_decision.reason, DenyReason::kOverloaded);
  EXPECT_TRUE(fixture.check(0, {"b", "1"}).allowed && fixture.check(0, {"other", "3"}).allowed);
}

TEST(BudgetUpdate, PreservesUsage) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 10, "per": "7d"})");
  EXPECT_EQ(fixture.count_allowed_checks(8, {"b"}), 8);
  fixture.put_budget("b", R"({"limit": 10, "per": "7d"})");
  fixture.put_budget("b", R"({"limit": 100, "per": "30d"})");
  EXPECT_EQ(fixture.count_allowed_checks(120, {"b"}), 92);
}

TEST(BudgetUpdate, ExhaustedBudgetAdmitsAfterRateIncrease) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 0, "burst": 100})");
  fixture.run_offered_load({"b"}, {500, 500}, 1s);
  fixture.put_budget("b", R"({"limit": 100, "burst": 100})");
  EXPECT_GT(fixture.measure_allowed_rate({"b"}, {500, 500}, 1s), 85);
}

TEST(BudgetUpdate, RepeatedUpdatesAddNoTokens) {
  SimulatorFixture fixture(2);
  double admitted = 0;
  for (int second = 0; second < 10; ++second) {
    fixture.put_budget("b",
                       second % 2 == 0 ? R"({"limit": 100})" : R"({"limit": 100, "max_keys": 5})");
    admitted += fixture.measure_allowed_rate({"b"}, {300, 300}, 1s);
  }
  EXPECT_LE(admitted, 100 + 100 * 10.1);
  EXPECT_GE(admitted, 1050);
}

TEST(BudgetUpdate, NewBudgetIsNeverUnknown) {
  SimulatorFixture fixture(1);
  fixture.agents[0].network_path.downstream.delay = 50ms;
  fixture.put_budget("new", R"({"limit": 1})");
  EXPECT_TRUE(fixture.check(0, {"new"}).allowed);
  EXPECT_EQ(fixture.check(0, {"never"}).error, CheckError::kUnknownBudget);
}

TEST(BudgetUpdate, RecreatedBudgetStartsFull) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 100})");
  EXPECT_EQ(fixture.count_allowed_checks(60, {"b"}), 60);
  fixture.apply_operation(coordinator::DeleteBudget{"b"});
  EXPECT_EQ(fixture.check(0, {"b"}).error, CheckError::kUnknownBudget);
  fixture.put_budget("b", R"({"limit": 0, "burst": 100})");
  EXPECT_EQ(fixture.count_allowed_checks(150, {"b"}), 100);
}

TEST(BudgetUpdate, DeletionCompletesRequestsWaitingForRecall) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 0, "burst": 1000})");
  fixture.run_offered_load({"b"}, {0, 500}, 200ms);
  fixture.agents[1].network_path.upstream.delay = 100ms;
  const auto reply = fixture.send_check(0, {{.budget = "b", .cost = Tokens(1000)}});
  fixture.apply_operation(coordinator::DeleteBudget{"b"});
  EXPECT_EQ(reply->error, CheckError::kUnknownBudget);
  fixture.run_for(1s);
  EXPECT_EQ(fixture.agents[0].get_core().get_sizes().bucket_count, 0U);
}

TEST(BudgetUpdate, ManyOverridesReachOldAndNewAgentsInPages) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 1, "per": "1h", "per_key": true})");
  fixture.agents[1].kill();
  std::size_t largest = 0;
  fixture.bug_injection.mutate_coordinator_frame = [&](CoordinatorFrame& frame) {
    largest = std::max(largest, frame.catalog_deltas.size());
  };
  fixture.coordinator.submit_operations({make_overrides(30'000)});
  fixture.run_for(100ms);
  fixture.agents[1].start();
  fixture.run_for(100ms);
  for (SimAgent& process : fixture.agents)
    EXPECT_EQ(process.get_core().get_catalog().find("b")->overrides.size(), 30'000U);
  EXPECT_LT(largest, 15'000U);
  EXPECT_EQ(fixture.count_allowed_checks(5, {"b", "29999"}), 3);
}

TEST(BudgetUpdate, InterruptedOverrideUpdateIsResynced) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 1, "per": "1h", "per_key": true})");
  fixture.coordinator.submit_operations({make_overrides(30'000)});
  while (!fixture.coordinator.get_core().is_applying()) fixture.run_for(1us);
  fixture.run_for(10us);
  EXPECT_TRUE(fixture.coordinator.get_core().is_applying());
  // The agent receives the first steps, and the coordinator crashes with all of them stored.
  fixture.restart_coordinator(false);
  EXPECT_EQ(fixture.agents[0].get_core().get_catalog().find("b")->overrides.size(), 30'000U);
}

}  // namespace
}  // namespace allot::sim
