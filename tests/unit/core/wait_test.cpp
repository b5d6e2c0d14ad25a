#include "tests/unit/core/simulator_fixture.h"

namespace allot::sim {
namespace {

using namespace std::chrono_literals;
using agent::CheckError;

TEST(Wait, ContinuesUnderReplacedBudget) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 1, "per": "1h"})");
  fixture.put_budget("gone", R"({"limit": 1, "per": "1h"})");
  ASSERT_EQ(fixture.count_allowed_checks(1, {"b"}) + fixture.count_allowed_checks(1, {"gone"}), 2);
  const auto waiting =
      fixture.send_check(0, {{.budget = "b", .key = std::string(100, 'k')}}, {.max_wait = 30s});
  const auto on_deleted_budget = fixture.send_check(0, {{"gone"}}, {.max_wait = 30s});
  fixture.run_for(1s);
  fixture.put_budget("b", R"({"limit": 5, "per": "1h", "per_key": true})");
  fixture.apply_operation(coordinator::DeleteBudget{"gone"});
  EXPECT_TRUE(fixture.wait_for_decision(waiting).allowed);
  EXPECT_EQ(fixture.coordinator.get_usage("b", std::string(100, 'k')).used, Tokens(1));
  EXPECT_EQ(fixture.wait_for_decision(on_deleted_budget).error, CheckError::kUnknownBudget);
}

TEST(Wait, QueueIsFifo) {
  SimulatorFixture fixture(1);
  fixture.put_budget("b", R"({"limit": 10})");
  EXPECT_EQ(fixture.count_allowed_checks(10, {"b"}), 10);
  const auto large = fixture.send_check(0, {{.budget = "b", .cost = Tokens(8)}}, {.max_wait = 5s});
  fixture.run_for(10ms);
  const auto small = fixture.send_check(0, {{"b"}}, {.max_wait = 5s});
  const auto short_wait = fixture.send_check(0, {{"b"}}, {.max_wait = 100ms});
  EXPECT_EQ(fixture.measure_allowed_rate({"b"}, {100}, 700ms), 0);
  EXPECT_TRUE(fixture.wait_for_decision(small).allowed && large->allowed);
  EXPECT_LT(large->decided_at, small->decided_at);
  EXPECT_TRUE(short_wait->completed && !short_wait->allowed);
}

TEST(Wait, WaitersGetTheFullRate) {
  for (const int agents : {1, 2}) {
    SimulatorFixture fixture(agents);
    fixture.put_budget("b", R"({"limit": 5, "burst": 1})");
    EXPECT_TRUE(fixture.check(0, {"b"}).allowed);
    const Time start = fixture.get_time();
    std::vector<std::shared_ptr<RecordedDecision>> replies;
    for (int n = 0; n < 10; ++n) {
      replies.push_back(fixture.send_check(n % agents, {{"b"}}, {.max_wait = 5s}));
      fixture.run_for(30ms);
    }
    for (const auto& reply : replies) EXPECT_TRUE(fixture.wait_for_decision(reply).allowed);
    EXPECT_LE(to_seconds(fixture.get_time() - start), 2.2) << agents;
  }
}

TEST(Wait, LongQueueIsNotLimitedByRoundTrips) {
  SimulatorFixture fixture(1);
  fixture.agents[0].network_path.upstream.delay = 20ms;
  fixture.put_budget("b", R"({"limit": 1000, "burst": 500})");
  std::shared_ptr<RecordedDecision> last;
  const Time start = fixture.get_time();
  for (int n = 0; n < 5500; ++n) last = fixture.send_check(0, {{"b"}}, {.max_wait = 60s});
  EXPECT_TRUE(fixture.wait_for_decision(last).allowed);
  EXPECT_LE(to_seconds(fixture.get_time() - start), 5.6);
}

TEST(Wait, CancelledCheckSpendsNothing) {
  for (const Duration cancel_delay : {100us, 100'000us}) {
    SimulatorFixture fixture(1);
    fixture.put_budget("b", R"({"limit": 1, "per": "2s", "burst": 2})");
    fixture.count_allowed_checks(cancel_delay < 1ms ? 1 : 2, {"b"});
    fixture.send_check(0, {{"b"}}, {.max_wait = 10s});
    fixture.run_for(cancel_delay);
    fixture.agents[0].cancel_check(fixture.agents[0].get_last_request_id());
    fixture.run_for(cancel_delay < 1ms ? 10ms : 2s);
    EXPECT_EQ(fixture.count_allowed_checks(3, {"b"}), 1);
  }
}

TEST(MinRemaining, WaitingLowPriorityCheckDoesNotBlockOthers) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 1000, "per": "7d"})");
  EXPECT_EQ(fixture.count_allowed_checks(1000, {.budget = "b", .min_remaining = Tokens(600)}), 400);
  const auto batch =
      fixture.send_check(0, {{.budget = "b", .min_remaining = Tokens(600)}}, {.max_wait = 30s});
  EXPECT_EQ(fixture.count_allowed_checks(1000, {"b"}), 600);
  EXPECT_FALSE(batch->allowed);
}

TEST(MinRemaining, LowPriorityChecksGetOnlyUnusedTokens) {
  SimulatorFixture fixture(2);
  fixture.put_budget("b", R"({"limit": 1000})");
  double interactive = 0;
  double batch = 0;
  std::vector<std::pair<double*, std::shared_ptr<RecordedDecision>>> replies;
  for (int n = 0; n < 25'000; ++n) {
    const bool low = n % 5 != 0;
    replies.emplace_back(
        low ? &batch : &interactive,
        fixture.send_check(fixture.random.next_bits() % 2,
                           {{.budget = "b", .min_remaining = Tokens(low ? 400 : 0)}}));
    fixture.run_for(400us);
  }
  fixture.run_for(1s);
  for (const auto& [count, reply] : replies) *count += reply->allowed ? 1 : 0;
  EXPECT_EQ(interactive, 5000);
  // A central bucket would leave 5,600. Tokens leased for interactive checks are unavailable here.
  EXPECT_NEAR(batch, 5200, 400);
}

}  // namespace
}  // namespace allot::sim
