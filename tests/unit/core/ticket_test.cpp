#include "tests/unit/core/simulator_fixture.h"

namespace allot::sim {
namespace {

using namespace std::chrono_literals;
using agent::CheckError;

TEST(Ticket, ReservationsCannotOvershootAndSettlingCorrectsThem) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 100, "per": "7d"})");
  std::vector<std::shared_ptr<RecordedDecision>> replies(5);
  for (auto& reply : replies)
    reply = fixture.send_check(0, {{.budget = "b", .cost = Tokens(60)}}, {.reserve = true});
  fixture.run_for(10ms);
  EXPECT_EQ(std::ranges::count_if(replies, [](const auto& reply) { return reply->allowed; }), 1);
  EXPECT_EQ(fixture.settle(0, *replies[0], 10), CheckError::kNone);
  EXPECT_EQ(fixture.settle(0, *replies[0], 99), CheckError::kNone);
  fixture.run_for(10ms);
  EXPECT_EQ(fixture.count_allowed_checks(100, {"b"}), 90);
}

TEST(Ticket, ExpiryLeavesEstimateSpent) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 100})");
  const RecordedDecision reply =
      fixture.check(0, {.budget = "b", .cost = Tokens(60)}, {.reserve = true, .ticket_ttl = 1s});
  fixture.run_for(1s);
  EXPECT_EQ(fixture.settle(0, reply, 0), CheckError::kUnknownTicket);
  EXPECT_EQ(fixture.agents[0].get_core().get_sizes().ticket_count, 0U);
  EXPECT_EQ(fixture.count_allowed_checks(100, {"b"}), 40);
}

TEST(Ticket, ForSeveralBudgetsTakesNamedCosts) {
  SimulatorFixture fixture(1);
  for (const char* name : {"tpm", "rpm"}) fixture.put_budget(name, R"({"limit": 0, "burst": 100})");
  const RecordedDecision reply = fixture.wait_for_decision(
      fixture.send_check(0, {{.budget = "tpm", .cost = Tokens(50)}, {"rpm"}}, {.reserve = true}));
  const auto settle = [&](agent::ActualCost cost) {
    return fixture.agents[0].settle(reply.ticket.value(), {&cost, 1});
  };
  EXPECT_EQ(settle({"", Tokens(5)}), CheckError::kMissingCost);
  EXPECT_EQ(settle({"other", Tokens(5)}), CheckError::kNotOnTicket);
  EXPECT_EQ(settle({"tpm", Tokens(5)}), CheckError::kNone);
  fixture.run_for(10ms);
  EXPECT_EQ(fixture.coordinator.get_usage("tpm").used, Tokens(5));
  EXPECT_EQ(fixture.coordinator.get_usage("rpm").used, Tokens(1));
}

TEST(Ticket, RefundAfterResetAddsNoTokens) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 100})");
  const RecordedDecision reply =
      fixture.check(0, {.budget = "b", .cost = Tokens(60)}, {.reserve = true});
  fixture.apply_operation(coordinator::ResetBuckets{"b"});
  EXPECT_EQ(fixture.count_allowed_checks(100, {"b"}), 100);
  fixture.settle(0, reply, 0);
  fixture.run_for(1s);
  EXPECT_EQ(fixture.count_allowed_checks(100, {"b"}), 0);
}

TEST(Ticket, RefundAppliesAfterRestartUnlessBucketWasReset) {
  for (const std::string kind : {"token_bucket", "fixed_window", "sliding_window", "sliding_log"}) {
    SimulatorFixture fixture(1);
    fixture.put_budget("b",
                       R"({"limit": 100, "per": "7d", "per_key": true, "kind": ")" + kind + "\"}");
    const auto reserve = [&](std::string_view key) {
      return fixture.check(0, {.budget = "b", .key = key, .cost = Tokens(60)}, {.reserve = true});
    };
    const RecordedDecision kept = reserve("kept");
    const RecordedDecision reset = reserve("reset");
    fixture.apply_operation(coordinator::ResetBuckets{"b", "reset"});
    ASSERT_TRUE(reserve("reset").allowed);
    fixture.restart_coordinator(true);
    fixture.run_for(3s);
    fixture.settle(0, kept, 10);
    fixture.run_for(1s);
    EXPECT_EQ(fixture.coordinator.get_usage("b", "kept").used, Tokens(10)) << kind;
    ASSERT_TRUE(reserve("other").allowed);
    fixture.settle(0, reset, 10);
    fixture.run_for(1s);
    EXPECT_EQ(fixture.coordinator.get_usage("b", "reset").used, Tokens(60)) << kind;
  }
}

TEST(Ticket, OldestOfManyIsRefundedAfterRestart) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 1000, "enforcement": "exact"})");
  std::vector<RecordedDecision> held(50);
  for (RecordedDecision& reply : held)
    reply = fixture.check(0, {.budget = "b", .cost = Tokens(10)}, {.reserve = true});
  fixture.restart_coordinator(true);
  fixture.run_for(3s);
  fixture.settle(0, held.front(), 0);
  fixture.run_for(1s);
  EXPECT_EQ(fixture.coordinator.get_usage("b").used, Tokens(490));
}

TEST(Ticket, ClampedTokensAreNotRefundedAfterRestart) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 100})");
  const RecordedDecision reply =
      fixture.check(0, {.budget = "b", .cost = Tokens(60)}, {.reserve = true});
  fixture.put_budget("b", R"({"limit": 0, "burst": 10})");
  fixture.restart_coordinator(true);
  fixture.run_for(3s);
  fixture.settle(0, reply, 20);
  fixture.run_for(1s);
  EXPECT_EQ(fixture.count_allowed_checks(10, {"b"}), 0);
}

TEST(Ticket, OverestimatesKeepHighUtilization) {
  SimulatorFixture fixture(3);
  fixture.put_budget("b", R"({"limit": 60000, "per": "1m"})");
  double spent = 0;
  for (int n = 0; n < 6000; ++n) {
    const auto reply =
        fixture.send_check(n % 3, {{.budget = "b", .cost = Tokens(400)}}, {.reserve = true});
    fixture.events.schedule_after(10s, [&, reply, n] {
      if (reply->allowed && fixture.settle(n % 3, *reply, 100) == CheckError::kNone && n >= 2400)
        spent += 100;
    });
    fixture.run_for(50ms);
  }
  fixture.run_for(21s);
  EXPECT_NEAR(spent / 180, 1000, 60);
}

TEST(Ticket, ClampedTokensAreNotRefunded) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 1000})");
  const RecordedDecision reply =
      fixture.check(0, {.budget = "b", .cost = Tokens(1000)}, {.reserve = true});
  fixture.put_budget("b", R"({"limit": 0, "burst": 100})");
  fixture.settle(0, reply, 900);
  EXPECT_EQ(fixture.count_allowed_checks(5, {"b"}), 0);
}

TEST(Debt, AppliesToFleetAndIsRepaidAtFullRate) {
  SimulatorFixture fixture(3);
  fixture.put_budget("b", R"({"limit": 1000})");
  fixture.run_offered_load({"b"}, {1000, 1000, 1000}, 2s);
  for (int n = 0; n < 2; ++n)
    fixture.agents[0].charge({.budget = "b", .cost = Tokens(3000)}, "same id");
  EXPECT_LT(fixture.measure_allowed_rate({"b"}, {0, 1000, 1000}, 2900ms), 5);
  fixture.run_offered_load({"b"}, {0, 1000, 1000}, 400ms);
  EXPECT_NEAR(fixture.measure_allowed_rate({"b"}, {0, 1000, 1000}, 2s), 1000, 100);
}

TEST(Debt, ChargeLostWithConnectionAppliesOnce) {
  for (const Duration reset_after : {100us, 700us}) {
    SimulatorFixture fixture(1);
    fixture.put_budget("b", R"({"limit": 0, "burst": 100})");
    fixture.agents[0].charge({.budget = "b", .cost = Tokens(30)});
    fixture.run_for(reset_after);
    fixture.agents[0].drop_connections();
    fixture.run_for(1s);
    EXPECT_EQ(fixture.coordinator.get_usage("b").used, Tokens(30));
  }
}

}  // namespace
}  // namespace allot::sim
