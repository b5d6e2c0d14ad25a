#include <absl/cleanup/cleanup.h>
#include <gmock/gmock.h>
#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <format>
#include <sstream>

#include "tests/unit/core/simulator_fixture.h"

// Checks that spend nothing, changes of limit, and charges and refunds through faults.
namespace allot::sim {
namespace {

using namespace std::chrono_literals;

struct KindAndEnforcement {
  const char* kind;
  const char* enforcement;
};

std::string to_test_name(const KindAndEnforcement& parameter) {
  return std::format("{}_{}", parameter.kind, parameter.enforcement);
}

void PrintTo(const KindAndEnforcement& parameter, std::ostream* out) {
  *out << to_test_name(parameter);
}

// The budget "b" allows 10 a year, and its tier "pro" 1,000 a second.
class YearlyBudget : public testing::TestWithParam<KindAndEnforcement> {
 protected:
  void SetUp() override { put_budget(10); }

  void put_budget(int limit) {
    fixture_.put_budget(
        "b", std::format(R"({{"kind": "{}", "enforcement": "{}", "limit": {}, "per": "366d",
                                   "per_key": true, "on_outage": "share",
                                   "tiers": {{"pro": {{"limit": 1000, "per": "1s"}},
                                              "small": {{"limit": 5, "per": "1s"}},
                                              "large": {{"limit": 1000}},
                                              "staff": {{"unlimited": true}}}}}})",
                         GetParam().kind, GetParam().enforcement, limit));
  }
  RecordedDecision spend(std::int64_t cost, std::string_view tier = "", agent::Check options = {}) {
    return fixture_.check(0, {"b", "key", tier, Tokens(cost)}, options);
  }
  int count_allowed() { return fixture_.count_allowed_checks(12, {"b", "key"}); }

  SimulatorFixture fixture_{1};
};

TEST_P(YearlyBudget, PeekWithOtherTierPreservesUsage) {
  ASSERT_TRUE(spend(10).allowed);
  EXPECT_EQ(spend(1, "pro", {.peek = true}).item_decision.remaining, Tokens(990));
  fixture_.run_for(3s);
  EXPECT_EQ(count_allowed(), 0);
}

TEST_P(YearlyBudget, DenialWithOtherTierPreservesUsage) {
  ASSERT_TRUE(spend(10).allowed);
  EXPECT_FALSE(spend(1000, "pro").allowed);
  fixture_.run_for(3s);
  EXPECT_EQ(count_allowed(), 0);
}

TEST_P(YearlyBudget, DenialByOtherBudgetPreservesUsage) {
  fixture_.put_budget("empty", R"({"limit": 0, "burst": 1})");
  fixture_.agents[0].charge({"empty"});
  ASSERT_TRUE(spend(10).allowed);
  fixture_.run_for(3s);
  EXPECT_FALSE(
      fixture_.wait_for_decision(fixture_.send_check(0, {{"b", "key", "pro"}, {"empty"}})).allowed);
  fixture_.run_for(3s);
  EXPECT_EQ(count_allowed(), 0);
}

TEST_P(YearlyBudget, KeyDeniedUnderNewTierRecoversAtItsRate) {
  ASSERT_TRUE(spend(10).allowed);
  const RecordedDecision denial = spend(1, "small");
  ASSERT_FALSE(denial.allowed);
  ASSERT_LE(denial.item_decision.retry_after, 2s);
  fixture_.run_for(denial.item_decision.retry_after);
  EXPECT_TRUE(spend(1, "small").allowed);
}

TEST_P(YearlyBudget, KeyDeniedUnderLowerTierRecoversAtItsOldRate) {
  ASSERT_TRUE(spend(1000, "pro").allowed);
  const RecordedDecision denial = spend(1);
  ASSERT_FALSE(denial.allowed);
  ASSERT_LE(denial.item_decision.retry_after, 2s);
  fixture_.run_for(denial.item_decision.retry_after);
  EXPECT_TRUE(spend(1).allowed);
}

TEST_P(YearlyBudget, PeekDoesNotChooseTheTierOfLaterCharges) {
  for (const std::string_view tier : {"staff", "pro"}) {
    spend(1, tier, {.peek = true});
    fixture_.agents[0].charge({.budget = "b", .key = "key", .cost = Tokens(3)});
  }
  fixture_.run_for(3s);
  EXPECT_EQ(count_allowed(), 4);
}

TEST_P(YearlyBudget, PeekInOutagePreservesUsage) {
  fixture_.coordinator.kill();
  fixture_.run_for(100ms);
  ASSERT_TRUE(spend(10).allowed);
  spend(1, "pro", {.peek = true});
  fixture_.run_for(3s);
  EXPECT_EQ(count_allowed(), 0);
}

TEST_P(YearlyBudget, LoweringAndRestoringTheLimitAddsNoTokens) {
  ASSERT_TRUE(spend(8).allowed);
  put_budget(5);
  EXPECT_EQ(count_allowed(), 0);
  fixture_.run_for(20s);
  fixture_.restart_coordinator(false);
  put_budget(10);
  EXPECT_EQ(count_allowed(), 2);
}

TEST_P(YearlyBudget, RefundAfterResetAddsNoTokens) {
  const RecordedDecision reservation = spend(10, "", {.reserve = true});
  fixture_.apply_operation(coordinator::ResetBuckets{"b", "key"});
  ASSERT_TRUE(spend(10).allowed);
  fixture_.settle(0, reservation, 0);
  EXPECT_EQ(count_allowed(), 0);
}

TEST_P(YearlyBudget, RefundAfterLoweringAddsNoMoreThanItsShare) {
  const RecordedDecision reservation = spend(4, "", {.reserve = true});
  ASSERT_TRUE(spend(6).allowed);
  put_budget(5);
  fixture_.settle(0, reservation, 0);
  EXPECT_EQ(count_allowed(), 0);
}

TEST_P(YearlyBudget, ReservationInOutageIsRefundedAfterwards) {
  fixture_.coordinator.stop();
  fixture_.run_for(600ms);
  const RecordedDecision reservation = spend(8, "", {.reserve = true});
  fixture_.coordinator.start();
  fixture_.run_for(2s);
  fixture_.settle(0, reservation, 1);
  EXPECT_EQ(count_allowed(), 9);
}

TEST_P(YearlyBudget, SpendingUnderHigherTierInOutageIsRecordedInFull) {
  ASSERT_TRUE(spend(5).allowed);
  fixture_.run_for(3s);
  fixture_.coordinator.kill();
  fixture_.run_for(10ms);
  ASSERT_TRUE(spend(500, "large").allowed);
  fixture_.coordinator.start();
  fixture_.run_for(2s);
  EXPECT_LE(spend(1, "large", {.peek = true}).item_decision.remaining, Tokens(500));
}

TEST_P(YearlyBudget, ReservationWhileStoreIsFailingIsRefundedAfterwards) {
  fixture_.coordinator.store_fails_until = fixture_.get_time() + 3s;
  fixture_.agents[0].charge({"b", "other"});
  fixture_.run_for(500ms);
  const RecordedDecision reservation = spend(8, "", {.reserve = true});
  fixture_.run_for(500ms);
  ASSERT_TRUE(spend(1).allowed);
  fixture_.run_for(4s);
  fixture_.settle(0, reservation, 1);
  EXPECT_EQ(count_allowed(), 8);
}

TEST_P(YearlyBudget, RefundOfSpendingThatExpiredUnderOtherTierAddsNoTokens) {
  const RecordedDecision reservation = spend(10, "pro", {.reserve = true});
  fixture_.run_for(20s);
  ASSERT_TRUE(spend(10).allowed);
  fixture_.settle(0, reservation, 0);
  EXPECT_EQ(count_allowed(), 0);
}

INSTANTIATE_TEST_SUITE_P(
    Accounting, YearlyBudget,
    testing::ValuesIn(std::to_array<KindAndEnforcement>({{"token_bucket", "leased"},
                                                         {"fixed_window", "leased"},
                                                         {"sliding_window", "leased"},
                                                         {"sliding_log", "exact"},
                                                         {"token_bucket", "local"},
                                                         {"sliding_log", "local"}})),
    [](const auto& each) { return to_test_name(each.param); });

TEST(Accounting, PeekKeepsTheTierInUsage) {
  SimulatorFixture fixture(1);
  fixture.put_budget(
      "b", R"({"limit": 10, "per": "1d", "per_key": true, "tiers": {"pro": {"limit": 99}}})");
  fixture.check(0, {"b", "key", "pro"});
  fixture.check(0, {"b", "key"}, {.peek = true});
  EXPECT_EQ(fixture.coordinator.get_usage("b", "key").tier, "pro");
}

TEST(Accounting, TierChangeAfterCrashAddsLostSpendingToLaterSpending) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 100, "per": "4s", "per_key": true,
                              "tiers": {"pro": {"limit": 200}}})");
  ASSERT_TRUE(fixture.check(0, {"b", "key", "pro", Tokens(200)}).allowed);
  fixture.restart_coordinator(false);
  fixture.run_for(2s);
  ASSERT_TRUE(fixture.check(0, {"b", "key", "", Tokens(50)}).allowed);
  // 2.22 s refill 111 tokens under the tier, and 50 of them were spent.
  EXPECT_LE(fixture.check(0, {"b", "key", "pro"}, {.peek = true}).item_decision.remaining,
            Tokens(61));
}

TEST(Accounting, LoweredBurstCausesNoDebtAndClampedSpendingRefillsAtOldRate) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 6000, "per": "1m"})");
  ASSERT_TRUE(fixture.check(0, {.budget = "b", .cost = Tokens(6000)}).allowed);
  fixture.put_budget("b", R"({"limit": 60, "per": "1m"})");
  EXPECT_EQ(fixture.coordinator.get_usage("b").used, Tokens(60));
  fixture.run_for(30s);
  fixture.put_budget("b", R"({"limit": 6000, "per": "1m"})");
  EXPECT_NEAR(fixture.coordinator.get_usage("b").used.to_double(), 3000, 30);
}

TEST(Accounting, CheckWithoutTicketDoesNotExtendPermitTtl) {
  for (const bool peek : {true, false}) {
    SimulatorFixture fixture(2);
    fixture.put_budget("jobs", R"({"kind": "concurrency", "limit": 20})");
    const agent::CheckItem all_permits{.budget = "jobs", .cost = Tokens(20)};
    for (int count = 0; count < 10; ++count)
      ASSERT_TRUE(fixture.check(0, {"jobs"}, {.ticket_ttl = 1s}).allowed);
    EXPECT_FALSE(fixture.check(0, all_permits, {.peek = peek}).allowed);
    fixture.run_for(50ms);
    fixture.agents[0].kill();
    fixture.run_for(6500ms);
    EXPECT_TRUE(fixture.check(1, all_permits).allowed) << "peek: " << peek;
  }
}

TEST(Accounting, ConcurrencyTicketRefundsRateBudget) {
  SimulatorFixture fixture(1);
  fixture.put_budget("tokens", R"({"kind": "fixed_window", "limit": 1000000, "per": "366d"})");
  fixture.put_budget("jobs", R"({"kind": "concurrency", "limit": 1000})");
  const agent::ActualCost cost{"tokens", Tokens(10)};
  for (int count = 0; count < 200; ++count) {
    const RecordedDecision reply = fixture.wait_for_decision(
        fixture.send_check(0, {{.budget = "tokens", .cost = Tokens(100)}, {"jobs"}}));
    fixture.agents[0].settle(reply.ticket.value(), {&cost, 1});
    fixture.run_for(5ms);
  }
  fixture.run_for(3s);
  EXPECT_EQ(fixture.coordinator.get_usage("tokens").used, Tokens(2000));
}

TEST(Accounting, RefundOfFallbackSpendingThatDidNotFitAddsNoTokens) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 0, "burst": 1000})");
  fixture.agents[0].network_path.upstream.blocked_until = fixture.get_time() + 5s;
  fixture.run_for(3s);
  const RecordedDecision fallback =
      fixture.check(0, {.budget = "b", .cost = Tokens(500)}, {.reserve = true});
  ASSERT_TRUE(fallback.allowed && fallback.degraded);
  ASSERT_TRUE(fixture.check(1, {.budget = "b", .cost = Tokens(700)}).allowed);
  fixture.run_for(5s);
  fixture.settle(0, fallback, 10);
  fixture.run_for(1s);
  EXPECT_EQ(fixture.coordinator.get_usage("b").used, Tokens(710));
}

TEST(Accounting, DebtOnFastBucketSurvivesCoordinatorCrash) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 1000})");
  fixture.agents[0].charge({.budget = "b", .cost = Tokens(600'000)});
  fixture.run_for(5s);
  fixture.restart_coordinator(false);
  EXPECT_NEAR(fixture.coordinator.get_usage("b").used.to_double(), 595'000, 500);
}

TEST(Accounting, ChargeWhoseReceiptIsLostCountsOnce) {
  for (const bool clean : {false, true}) {
    SimulatorFixture fixture(1);
    fixture.put_budget("b", R"({"limit": 0, "burst": 1000})");
    fixture.agents[0].network_path.downstream.blocked_until = fixture.get_time() + 100ms;
    fixture.agents[0].charge({.budget = "b", .cost = Tokens(500)});
    fixture.run_for(20ms);
    fixture.agents[0].drop_connections();
    fixture.restart_coordinator(clean);
    fixture.run_for(3s);
    EXPECT_EQ(fixture.coordinator.get_usage("b").used, Tokens(500));
    EXPECT_EQ(fixture.agents[0].get_core().get_ledger().get_totals().adjustment_count, 0U);
  }
}

TEST(Accounting, ChargeIsKeptUntilItIsDurable) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 1000})");
  fixture.coordinator.store_fails_until = fixture.get_time() + 3s;
  for (int count = 0; count < 500; ++count) {
    fixture.agents[0].charge({"b"});
    fixture.run_for(4ms);
  }
  fixture.coordinator.stop();
  fixture.run_for(1s);
  fixture.coordinator.start();
  fixture.run_for(3s);
  EXPECT_EQ(fixture.coordinator.get_usage("b").used, Tokens(500));
}

TEST(Accounting, AgentRestartInOutagePreservesChargesAndFallbackSpending) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 1000})");
  fixture.coordinator.stop();
  fixture.run_for(600ms);
  ASSERT_TRUE(fixture.check(0, {.budget = "b", .cost = Tokens(30)}).allowed);
  for (int count = 0; count < 2; ++count) {
    fixture.agents[0].charge({.budget = "b", .cost = Tokens(200)});
    fixture.run_for(600ms);
    fixture.agents[0].kill();
    fixture.agents[0].start(true);
    fixture.run_for(300ms);
  }
  fixture.coordinator.start();
  fixture.run_for(3s);
  EXPECT_EQ(fixture.coordinator.get_usage("b").used, Tokens(430));
}

// A receipt turns the deferred refund into a new adjustment, which is sent before the ledger is
// saved. The next process restores the old record, and must send the refund under the same id.
TEST(Accounting, DeferredRefundCountsOnceAfterAgentCrash) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 1000, "per_key": true})");
  fixture.coordinator.store_fails_until = fixture.get_time() + 3s;
  fixture.agents[0].charge({"b", "other"});
  fixture.run_for(500ms);
  const RecordedDecision reservation =
      fixture.check(0, {.budget = "b", .key = "key", .cost = Tokens(100)}, {.reserve = true});
  ASSERT_TRUE(reservation.allowed && reservation.degraded);
  fixture.run_for(500ms);
  fixture.settle(0, reservation, 60);
  while (fixture.agents[0].get_core().get_ledger().get_totals().adjustment_count > 0)
    fixture.run_for(1ms);
  ASSERT_EQ(fixture.coordinator.get_usage("b", "key").used, Tokens(60));
  fixture.agents[0].kill();
  fixture.agents[0].start(true);
  fixture.run_for(3s);
  EXPECT_EQ(fixture.coordinator.get_usage("b", "key").used, Tokens(60));
}

TEST(Accounting, SettlementsInOutageWithAllowPreserveUsage) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 1000, "on_outage": "allow"})");
  fixture.coordinator.kill();
  fixture.run_for(10ms);
  std::array<RecordedDecision, 3> reservations;
  for (RecordedDecision& reply : reservations)
    reply = fixture.check(0, {.budget = "b", .cost = Tokens(800)}, {.reserve = true});
  for (const RecordedDecision& reply : reservations) fixture.settle(0, reply, 300);
  fixture.coordinator.start();
  fixture.run_for(2s);
  EXPECT_EQ(fixture.coordinator.get_usage("b").used, Tokens(900));
}

TEST(Accounting, UnconfirmedChargeCountsInTheOutageThatFollows) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 1000})");
  fixture.block_traffic(0, 1s);
  fixture.agents[0].charge({.budget = "b", .cost = Tokens(5000)});
  fixture.run_for(500ms);
  EXPECT_FALSE(fixture.check(0, {"b"}).allowed);
}

TEST(Accounting, ReceiptOfCrashedAgentCostsLaterChecksNoCommits) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 1000, "enforcement": "exact"})");
  fixture.agents[0].charge({"b"});
  fixture.run_for(5ms);
  fixture.agents[0].kill();
  const std::uint64_t commit_count = fixture.coordinator.commit_count;
  EXPECT_EQ(fixture.count_allowed_checks(100, {"b"}), 100);
  EXPECT_LE(fixture.coordinator.commit_count, commit_count + 1);
}

TEST(Accounting, AgentRejectsCoordinatorThatSendsNoReceipts) {
  SimulatorFixture fixture(1);
  fixture.bug_injection.mutate_coordinator_frame = [](CoordinatorFrame& frame) {
    if (frame.hello_ack) frame.hello_ack->sends_receipts = false;
  };
  fixture.restart_coordinator(true);
  fixture.run_for(2s);
  EXPECT_FALSE(fixture.agents[0].get_core().is_coordinator_up());
}

TEST(Accounting, ChargeAtTwiceMaxKeysIsLoggedAsDropped) {
  SimulatorFixture fixture(1);
  std::ostringstream log;
  const absl::Cleanup restore_logger = [logger = spdlog::default_logger()] {
    spdlog::set_default_logger(logger);
  };
  spdlog::set_default_logger(std::make_shared<spdlog::logger>(
      "test", std::make_shared<spdlog::sinks::ostream_sink_st>(log)));
  fixture.put_budget("b", R"({"limit": 0, "burst": 10, "per_key": true, "max_keys": 1})");
  for (const std::string_view key : {"first", "second", "third"}) {
    fixture.agents[0].charge({.budget = "b", .key = key, .cost = Tokens(7)});
    fixture.run_for(3s);
  }
  EXPECT_THAT(log.str(),
              testing::HasSubstr("dropped charges of 7 tokens on new keys, the last in budget b,"));
}

TEST(Accounting, SlidingWindowSustainsEvenlySpacedChecksWithinItsLimit) {
  for (const int limit : {1, 2, 5}) {
    SimulatorFixture fixture(1);
    fixture.put_budget(
        "b",
        std::format(R"({{"kind": "sliding_window", "limit": {}, "enforcement": "exact"}})", limit));
    int allowed_count = 0;
    for (int count = 0; count < 40; ++count) {
      allowed_count += fixture.check(0, {"b"}).allowed ? 1 : 0;
      fixture.run_for(1100ms / limit);
    }
    EXPECT_EQ(allowed_count, 40) << "limit " << limit;
  }
}

}  // namespace
}  // namespace allot::sim
