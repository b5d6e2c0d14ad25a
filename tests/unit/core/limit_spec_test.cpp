#include "tests/unit/core/simulator_fixture.h"

namespace allot::sim {
namespace {

using namespace std::chrono_literals;
using agent::CheckError;

TEST(Tier, TiersShareUsageAndOverrideTakesPrecedence) {
  SimulatorFixture fixture(2);
  fixture.put_budget(
      "b", R"({"limit": 30, "per": "7d", "per_key": true, "tiers": {"pro": {"limit": 100}}})");
  EXPECT_EQ(fixture.count_allowed_checks(20, {"b", "k"}), 20);
  EXPECT_EQ(fixture.count_allowed_checks(50, {"b", "k", "pro"}), 50);
  EXPECT_EQ(fixture.count_allowed_checks(5, {"b", "k"}), 0);
  EXPECT_EQ(fixture.count_allowed_checks(50, {"b", "k", "pro"}), 30);
  fixture.apply_operation(OverrideDelta{"b", "k", LimitSpec{Tokens(110)}});
  EXPECT_EQ(fixture.count_allowed_checks(50, {"b", "k", "pro"}), 10);
  fixture.apply_operation(OverrideDelta{"b", "k", LimitSpec{.unlimited = true}});
  EXPECT_EQ(fixture.count_allowed_checks(500, {"b", "k"}), 500);
  EXPECT_EQ(fixture.check(0, {"b", "k", "gold"}).error, CheckError::kUnknownTier);
}

TEST(Tier, LoweringDefaultDoesNotClampHigherTierUsage) {
  SimulatorFixture fixture(1);
  fixture.put_budget(
      "b",
      R"({"limit": 0, "burst": 10, "per_key": true, "tiers": {"pro": {"limit": 0, "burst": 100}}})");
  EXPECT_EQ(fixture.count_allowed_checks(100, {"b", "k", "pro"}) +
                fixture.count_allowed_checks(1, {"b", "k"}),
            100);
  fixture.put_budget(
      "b",
      R"({"limit": 0, "burst": 9, "per_key": true, "tiers": {"pro": {"limit": 0, "burst": 100}}})");
  EXPECT_LE(fixture.count_allowed_checks(100, {"b", "k", "pro"}), 1);
}

TEST(Tier, CheckWaitingForRecallKeepsItsTier) {
  SimulatorFixture fixture(3);
  fixture.put_budget(
      "b",
      R"({"limit": 0, "burst": 100, "per_key": true, "tiers": {"pro": {"limit": 0, "burst": 10000}}})");
  fixture.run_offered_load({"b", "k", "pro"}, {0, 0, 500}, 600ms);
  fixture.agents[2].network_path.upstream.delay = 100ms;
  const auto default_tier = fixture.send_check(0, {{"b", "k"}});
  fixture.run_for(5ms);
  EXPECT_TRUE(fixture.check(1, {"b", "k", "pro"}).allowed);
  EXPECT_FALSE(fixture.wait_for_decision(default_tier).allowed);
}

TEST(Override, TemporaryUnlimitedOverrideRefillsNothing) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 3, "per": "7d", "per_key": true})");
  EXPECT_EQ(fixture.count_allowed_checks(3, {"b", "k"}), 3);
  fixture.apply_operation(OverrideDelta{"b", "k", LimitSpec{.unlimited = true}});
  fixture.apply_operation(OverrideDelta{"b", "k"});
  EXPECT_EQ(fixture.count_allowed_checks(3, {"b", "k"}), 0);
}

TEST(Reset, RefillsOneOrAllKeysDespiteLeases) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 0, "burst": 500, "per_key": true})");
  EXPECT_EQ(fixture.count_allowed_checks(300, {"b", "other"}) +
                fixture.count_allowed_checks(300, {"b", "k"}),
            600);
  fixture.apply_operation(coordinator::ResetBuckets{"b", "k"});
  EXPECT_EQ(fixture.count_allowed_checks(600, {"b", "k"}), 500);
  const auto top_keys = fixture.coordinator.get_top_keys("b");
  ASSERT_EQ(top_keys.size(), 2U);
  EXPECT_EQ(top_keys[1].used, Tokens(300));
  fixture.apply_operation(coordinator::ResetBuckets{"b"});
  EXPECT_EQ(fixture.count_allowed_checks(600, {"b", "k"}) +
                fixture.count_allowed_checks(600, {"b", "other"}),
            1000);
}

TEST(Reset, AppliesToLocalBudgetAtEveryAgent) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 3, "per": "7d", "per_key": true, "enforcement": "local"})");
  const auto count_allowed_on_both_keys = [&] {
    return fixture.count_allowed_checks(10, {"b", "k"}) +
           fixture.count_allowed_checks(10, {"b", "other"});
  };
  EXPECT_EQ(count_allowed_on_both_keys(), 12);
  fixture.apply_operation(coordinator::ResetBuckets{"b", "k"});
  EXPECT_EQ(count_allowed_on_both_keys(), 6);
  fixture.apply_operation(coordinator::ResetBuckets{"b"});
  EXPECT_EQ(count_allowed_on_both_keys(), 12);
}

}  // namespace
}  // namespace allot::sim
