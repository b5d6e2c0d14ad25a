#include <format>

#include "common/budget/serialization.h"
#include "tests/unit/core/simulator_fixture.h"

namespace allot::sim {
namespace {

using namespace std::chrono_literals;
using agent::DenyReason;

// Returns the decision for each item of a check at the first agent.
std::vector<agent::ItemDecision> get_item_decisions(SimulatorFixture& fixture,
                                                    const std::vector<agent::CheckItem>& items) {
  std::vector<agent::ItemDecision> item_decisions;
  const auto copy_decisions = [&](const agent::Decision* decision) {
    if (decision != nullptr) item_decisions.assign_range(decision->items);
  };
  copy_decisions(fixture.agents[0].check({.items = items}, [&] { return copy_decisions; }));
  fixture.run_for(10ms);
  return item_decisions;
}

TEST(MultiBudgetCheck, DenialByOneBudgetDebitsNoOther) {
  SimulatorFixture fixture(2);
  fixture.put_budget("org", R"({"limit": 10, "per": "7d"})");
  fixture.put_budget("user", R"({"limit": 5, "per": "7d", "per_key": true})");
  const auto count_allowed = [&](std::string_view user, int count) {
    int allowed = 0;
    for (int n = 0; n < count; ++n)
      allowed +=
          fixture.wait_for_decision(fixture.send_check(n % 2, {{"org"}, {"user", user}})).allowed
              ? 1
              : 0;
    return allowed;
  };
  EXPECT_EQ(count_allowed("a", 8), 5);
  EXPECT_EQ(count_allowed("b", 5), 5);
  EXPECT_EQ(count_allowed("c", 2), 0);
  EXPECT_EQ(fixture.count_allowed_checks(9, {"user", "c"}), 5);
}

TEST(MultiBudgetCheck, ConcurrentDenialsDebitNoOtherBudget) {
  for (std::uint64_t seed = 1; seed <= 10; ++seed) {
    SimulatorFixture fixture(3, seed);
    fixture.put_budget("org", R"({"limit": 0, "burst": 5000})");
    fixture.put_budget("user", R"({"limit": 0, "burst": 7, "per_key": true})");
    std::vector<std::shared_ptr<RecordedDecision>> replies;
    for (int n = 0; n < 3000; ++n) {
      replies.push_back(fixture.send_check(
          fixture.random.next_bits() % 3,
          {{"org"}, {"user", std::to_string(fixture.random.next_bits() % 100)}}));
      fixture.run_for(100us);
    }
    fixture.run_for(3s);
    const auto allowed =
        std::ranges::count_if(replies, [](const auto& reply) { return reply->allowed; });
    EXPECT_EQ(allowed, 700);
    EXPECT_EQ(fixture.coordinator.get_usage("org").used, Tokens(allowed));
  }
}

TEST(MultiBudgetCheck, LongestRetryIsPrimaryAndDuplicateItemsAreSummed) {
  SimulatorFixture fixture(1);
  fixture.put_budget("second", R"({"limit": 2})");
  fixture.put_budget("hour", R"({"limit": 2, "per": "1h"})");
  EXPECT_EQ(fixture.count_allowed_checks(3, {"second"}) + fixture.count_allowed_checks(2, {"hour"}),
            4);
  EXPECT_EQ(fixture.wait_for_decision(fixture.send_check(0, {{"second"}, {"hour"}})).budget,
            "hour");
  EXPECT_EQ(fixture.wait_for_decision(fixture.send_check(0, {{"second"}, {"second"}, {"second"}}))
                .item_decision.reason,
            DenyReason::kTooLarge);
}

TEST(MultiBudgetCheck, DenialExcludesOtherCostsFromTimeUntilFull) {
  for (const char* enforcement : {"local", "leased", "exact"}) {
    for (const char* kind : {"token_bucket", "fixed_window", "sliding_window", "sliding_log"}) {
      SCOPED_TRACE(std::format("{} {}", enforcement, kind));
      SimulatorFixture fixture(1);
      fixture.put_budget("gate", R"({"limit": 1, "per": "1d"})");
      fixture.put_budget("b",
                         std::format(R"({{"limit": 10, "per": "1h", "per_key": true, "kind": "{}",
                                     "enforcement": "{}"}})",
                                     kind, enforcement));
      EXPECT_EQ(fixture.count_allowed_checks(1, {"gate"}) +
                    fixture.count_allowed_checks(2, {"b", "used"}),
                3);
      const Duration expected =
          fixture.check(0, {"b", "used"}, {.peek = true}).item_decision.time_until_full;
      const auto item_decisions =
          get_item_decisions(fixture, {{"gate"}, {"b", "used"}, {"b", "unused"}});
      ASSERT_TRUE(item_decisions.at(0).denies_check());
      EXPECT_EQ(item_decisions[1].remaining, Tokens(8));
      // A sliding window's last token fades later if a third is escrowed: by 1/2 - 1/3 of `per`,
      // or by 1/2 - 1/4 if a lease may be spent from too.
      const double tolerance = std::string_view(kind) == "sliding_window" ? 901 : 1;
      EXPECT_NEAR(to_seconds(item_decisions[1].time_until_full), to_seconds(expected), tolerance);
      EXPECT_EQ(item_decisions[2].remaining, Tokens(10));
      EXPECT_EQ(item_decisions[2].time_until_full, 0s);
    }
  }
}

TEST(MultiBudgetCheck, DenialAtMaxKeysReportsEveryLimit) {
  SimulatorFixture fixture(1);
  fixture.put_budget("local", R"({"limit": 1, "per": "1h", "per_key": true, "max_keys": 1,
                         "enforcement": "local", "tiers": {"pro": {"limit": 7}}})");
  fixture.put_budget("other", R"({"limit": 100, "per": "1m"})");
  EXPECT_EQ(fixture.count_allowed_checks(1, {"local", "a"}), 1);
  const auto item_decisions =
      get_item_decisions(fixture, {{"other"}, {"local", "b", "pro"}, {"other"}});
  EXPECT_EQ(std::pair(item_decisions.at(1).reason, item_decisions[1].limit),
            std::pair(DenyReason::kOverloaded, Tokens(7)));
  for (const agent::ItemDecision& other : {item_decisions[0], item_decisions[2]}) {
    EXPECT_EQ(std::tuple(other.limit, other.period, other.has_counts),
              std::tuple(Tokens(100), 1min, false));
  }
}

TEST(Enforcement, LocalMonthIsFullWhenItsWindowEnds) {
  SimulatorFixture fixture(1);
  fixture.put_budget(
      "b", R"({"kind": "fixed_window", "limit": 9, "per": "month", "enforcement": "local"})");
  const agent::ItemDecision first = fixture.check(0, {"b"}).item_decision;
  EXPECT_EQ(first.month_zone, absl::UTCTimeZone());
  EXPECT_EQ(first.time_until_full, fixture.check(0, {"b"}).item_decision.time_until_full);
}

TEST(Peek, SpendsNothingAndReportsFleetTokens) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 0, "burst": 100})");
  EXPECT_EQ(fixture.count_allowed_checks(40, {"b"}), 40);
  EXPECT_TRUE(fixture.check(0, {.budget = "b", .cost = Tokens(60)}, {.peek = true}).allowed);
  EXPECT_FALSE(fixture.check(0, {.budget = "b", .cost = Tokens(61)}, {.peek = true}).allowed);
  EXPECT_EQ(fixture.count_allowed_checks(100, {"b"}), 60);
}

TEST(Shadow, CountsButNeverDenies) {
  SimulatorFixture fixture(1);
  fixture.put_budget("trial", R"({"limit": 1, "per": "1h", "shadow": true})");
  fixture.put_budget("real", R"({"limit": 2, "per": "1h"})");
  const auto check_both = [&] {
    return fixture.wait_for_decision(fixture.send_check(0, {{"trial"}, {"real"}}));
  };
  EXPECT_FALSE(check_both().shadow_denied);
  const RecordedDecision second = check_both();
  EXPECT_TRUE(second.allowed && second.shadow_denied);
  EXPECT_EQ(check_both().budget, "real");
}

TEST(Shadow, DescribesTheReplyOnlyIfNoBudgetIsEnforced) {
  SimulatorFixture fixture(1);
  fixture.put_budget("trial", R"({"limit": 2, "per": "1d", "shadow": true})");
  fixture.put_budget("real", R"({"limit": 10, "per": "1d"})");
  EXPECT_EQ(fixture.check(0, {"trial"}).item_decision.remaining, Tokens(1));
  for (const int expected_remaining : {9, 8, 7}) {
    std::vector<agent::CheckItem> items{{"trial"}, {"real"}};
    if (expected_remaining % 2 == 0) std::ranges::reverse(items);
    const RecordedDecision reply = fixture.wait_for_decision(fixture.send_check(0, items));
    EXPECT_EQ(std::tuple(reply.budget, reply.item_decision.limit, reply.item_decision.remaining),
              std::tuple("real", Tokens(10), Tokens(expected_remaining)));
  }
}

TEST(Shadow, DoesNotDenyAtMaxKeys) {
  SimulatorFixture fixture(1);
  fixture.put_budget(
      "trial",
      R"({"limit": 1, "per": "1h", "shadow": true, "per_key": true, "max_keys": 1, "enforcement": "local"})");
  fixture.put_budget("real", R"({"limit": 100})");
  for (const char* key : {"a", "b", "c"})
    EXPECT_TRUE(
        fixture.wait_for_decision(fixture.send_check(0, {{"real"}, {"trial", key}})).allowed);
}

std::vector<std::string> get_top_keys(SimulatorFixture& fixture) {
  std::vector<std::string> keys;
  for (const auto& usage : fixture.coordinator.get_top_keys("b")) keys.push_back(usage.key);
  return keys;
}

// The keys from `first` down, as many as the list holds.
std::vector<std::string> make_descending_keys(int first) {
  std::vector<std::string> keys;
  while (keys.size() < coordinator::TopKeys::kMaxSize) keys.push_back(std::to_string(first--));
  return keys;
}

TEST(TopKeys, StayOrderedByUsageWithoutTraffic) {
  for (const char* kind : {"token_bucket", "fixed_window", "sliding_window", "sliding_log"}) {
    SCOPED_TRACE(kind);
    SimulatorFixture fixture(1);
    fixture.put_budget(
        "b",
        std::format(R"({{"limit": 200, "per": "366d", "per_key": true, "kind": "{}"}})", kind));
    for (int cost = 101; cost <= 200; ++cost)
      fixture.check(0, {.budget = "b", .key = std::to_string(cost), .cost = Tokens(cost)});
    for (int n = 0; n < 30; ++n, fixture.run_for(130ms))
      ASSERT_EQ(get_top_keys(fixture), make_descending_keys(200));
    fixture.apply_operation(coordinator::ResetBuckets{"b", "200"});
    fixture.run_for(6s);
    EXPECT_EQ(get_top_keys(fixture), make_descending_keys(199));
  }
}

TEST(TopKeys, DoNotChangeAmongEqualKeys) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 0, "burst": 5, "per_key": true})");
  EXPECT_EQ(fixture.count_allowed_keys(100, {"b"}), 100);
  const std::vector<std::string> expected = get_top_keys(fixture);
  ASSERT_EQ(expected.size(), coordinator::TopKeys::kMaxSize);
  for (int n = 0; n < 30; ++n, fixture.run_for(130ms)) ASSERT_EQ(get_top_keys(fixture), expected);
}

TEST(TopKeys, TrackAcquiredAndReleasedPermits) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"kind": "concurrency", "limit": 100, "per_key": true})");
  std::vector<RecordedDecision> replies;
  for (int cost = 50; cost > 30; --cost)
    replies.push_back(
        fixture.check(0, {.budget = "b", .key = std::to_string(cost), .cost = Tokens(cost)}));
  fixture.run_for(8s);
  EXPECT_EQ(get_top_keys(fixture), make_descending_keys(50));
  for (const RecordedDecision& reply : replies) fixture.agents[0].settle(reply.ticket.value(), {});
  fixture.run_for(1s);
  EXPECT_TRUE(fixture.check(0, {"b", "light"}).allowed);
  EXPECT_EQ(get_top_keys(fixture), std::vector<std::string>{"light"});
}

TEST(Counters, DeltasExceedingOneFrameArriveWithinASecond) {
  constexpr int kBudgetCount = 12'000;
  SimulatorFixture fixture(1);
  Budget budget = parse_budget_json("b", R"({"limit": 1000, "enforcement": "local"})");
  std::vector<coordinator::CatalogOperation> operations;
  for (int n = 0; n < kBudgetCount; ++n) {
    budget.name = std::to_string(n);
    operations.emplace_back(coordinator::PutBudget{budget});
  }
  fixture.coordinator.submit_operations(std::move(operations));
  fixture.run_for(1s);
  for (int n = 0; n < kBudgetCount; ++n) fixture.check(0, {std::to_string(n)});
  fixture.run_for(1010ms);
  int reported_count = 0;
  for (const auto& [name, state] : fixture.coordinator.get_core().get_catalog().get_budgets())
    reported_count += state.counters.allowed == 1 ? 1 : 0;
  EXPECT_EQ(reported_count, kBudgetCount);
}

TEST(Enforcement, ExactLeasesNothingAndLocalRequestsNothing) {
  SimulatorFixture fixture(2);
  fixture.put_budget("local", R"({"limit": 30, "per": "1h", "enforcement": "local"})");
  fixture.put_budget("exact", R"({"limit": 30, "per": "1h", "enforcement": "exact"})");
  EXPECT_EQ(fixture.count_allowed_checks(100, {"local"}), 60);
  EXPECT_EQ(fixture.count_lease_requests(), 0U);
  EXPECT_EQ(fixture.count_allowed_checks(100, {"exact"}), 30);
  EXPECT_EQ(fixture.count_lease_requests(), 100U);
}

}  // namespace
}  // namespace allot::sim
