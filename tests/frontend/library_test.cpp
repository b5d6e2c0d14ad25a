#include <allot/limiter.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <future>
#include <thread>

#include "tests/support/standalone_deployment.h"

namespace allot::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using Code = CallStatus::Code;
using Reason = CheckResult::Reason;

Json make_nonrefilling_budget(int burst) {
  return {{"limit", 0}, {"burst", burst}, {"on_outage", "deny"}};
}

void expect_failure(const CallStatus& status, Code code, const std::string& expected_text) {
  EXPECT_EQ(status.code, code) << status.message;
  EXPECT_THAT(status.message, HasSubstr(expected_text));
}

class LibraryTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_TRUE(limiter.ready(kTestTimeout)); }

  // Exhausts the budget "slow", whose next token then takes 30 s to refill.
  void drain_slow_budget() {
    fleet.put_budget("slow", {{"limit", 1}, {"per", "30s"}});
    ASSERT_TRUE(limiter.check({"slow"}).allowed);
  }

  StandaloneDeployment fleet{1};
  Limiter limiter{{.coordinator = fleet.coordinator.get_url()}};
};

TEST_F(LibraryTest, ThreadsAndCallbacksShareBudgetWithAgent) {
  fleet.put_budget("b", make_nonrefilling_budget(3000));
  std::atomic<int> allowed = 0;
  std::atomic<int> response_count = 0;
  const auto record_result = [&](const CheckResult& result) {
    allowed += result.allowed ? 1 : 0;
    response_count += result.status.ok() ? 1 : 0;
  };
  std::array<std::jthread, 4> threads;
  for (std::jthread& caller_thread : threads) {
    caller_thread = std::jthread([&] {
      for (int n = 0; n < 300; ++n) {
        record_result(limiter.check({"b"}));
        limiter.check({"b"}, {}, record_result);
      }
    });
  }
  threads = {};
  limiter.stop();
  EXPECT_EQ(response_count, 2400);
  EXPECT_TRUE(
      wait_until([&] { return (allowed += fleet.count_allowed_checks(200, "budget=b")) >= 3000; }));
  EXPECT_EQ(allowed, 3000);
  EXPECT_THAT(limiter.metrics(), HasSubstr(R"(allot_decisions_total{budget="b")"));
}

TEST_F(LibraryTest, ThreadsSharingHandleAllowExactlyTheBurst) {
  constexpr int kBurst = 200'000;
  Json budget = make_nonrefilling_budget(kBurst);
  budget["per_key"] = true;
  fleet.put_budget("b", budget);
  const Limiter::Bucket bucket = limiter.bucket("b", "alice");
  std::atomic<int> allowed = 0;
  std::array<std::jthread, 4> threads;
  for (std::jthread& caller_thread : threads) {
    caller_thread = std::jthread([&] {
      while (bucket.check().allowed) allowed += limiter.check({"b", "alice"}).allowed ? 2 : 1;
    });
  }
  threads = {};
  EXPECT_TRUE(wait_until([&] {
    while (bucket.check().allowed) ++allowed;
    return allowed >= kBurst;
  }));
  EXPECT_EQ(allowed, kBurst);
  EXPECT_THAT(limiter.metrics(), HasSubstr(R"({budget="b",result="allowed"} 200000)"));
  EXPECT_EQ(limiter.bucket("b", "bob").check(5).remaining, kBurst - 5);
}

TEST_F(LibraryTest, HandleTracksBudgetUpdates) {
  const Limiter::Bucket bucket = limiter.bucket("b", "alice", "pro");
  const auto send_checks_until = [&](auto condition) {
    return wait_until([&] {
      for (int n = 0; n < 100; ++n) std::ignore = bucket.check();
      return condition(bucket.check());
    });
  };
  expect_failure(bucket.check().status, Code::kNotFound, "'b'");
  for (const int limit : {1'000'000, 2'000'000}) {
    fleet.put_budget("b",
                     {{"limit", 1}, {"per_key", true}, {"tiers", {{"pro", {{"limit", limit}}}}}});
    EXPECT_TRUE(send_checks_until([&](const auto& result) { return result.limit == limit; }));
  }
  expect_failure(bucket.check(0).status, Code::kInvalid, "cost");
  EXPECT_EQ(bucket.check(2'000'001).reason, Reason::kTooLarge);
  fleet.put_budget("b", {{"limit", 2'000'000}, {"per_key", true}});
  EXPECT_TRUE(
      send_checks_until([](const auto& result) { return result.status.code == Code::kInvalid; }));
  limiter.stop();
  expect_failure(bucket.check().status, Code::kUnavailable, "stopping");
}

TEST_F(LibraryTest, MultiBudgetCheckIsAtomic) {
  fleet.put_budget("org", make_nonrefilling_budget(10));
  fleet.put_budget(
      "user",
      {{"limit", 2}, {"per", "7d"}, {"per_key", true}, {"tiers", {{"pro", {{"limit", 4}}}}}});
  const std::array<Spend, 2> spends{{{.budget = "org", .cost = 3}, {"user", "alice", 3, "pro"}}};
  EXPECT_TRUE(limiter.check_all(spends).allowed);
  const CheckResult denied = limiter.check_all(spends);
  EXPECT_EQ(std::tuple(denied.allowed, denied.reason, denied.index, denied.limit),
            std::tuple(false, Reason::kExhausted, 1, 4));
  EXPECT_GT(denied.retry_after, 24h);
  EXPECT_FALSE(limiter.check({.budget = "org", .keep = 7}).allowed);
  EXPECT_TRUE(limiter.check({.budget = "org", .cost = 7}, {.peek = true}).allowed);
  EXPECT_TRUE(limiter.check({.budget = "org", .cost = 7}).allowed);
  const CheckResult oversized = limiter.check({.budget = "org", .cost = 11});
  EXPECT_EQ(oversized.reason, Reason::kTooLarge);
  EXPECT_FALSE(oversized.retry_after);
}

TEST_F(LibraryTest, SettleAndChargeAdjustUsage) {
  fleet.put_budget("b", make_nonrefilling_budget(10));
  fleet.put_budget("jobs", {{"kind", "concurrency"}, {"limit", 1}});
  const std::string ticket = limiter.check({.budget = "b", .cost = 8}, {.reserve = true}).ticket;
  expect_failure(limiter.settle(ticket, -1), Code::kInvalid, "'cost'");
  EXPECT_TRUE(limiter.settle(ticket, 2).ok());
  for (int n = 0; n < 2; ++n) EXPECT_TRUE(limiter.charge({.budget = "b", .cost = 3}, "id").ok());
  const std::string permit_ticket = limiter.check({"jobs"}).ticket;
  EXPECT_FALSE(limiter.check({"jobs"}).allowed);
  EXPECT_TRUE(limiter.settle_all(permit_ticket).ok());
  EXPECT_TRUE(wait_until([&] { return limiter.check({"jobs"}).allowed; }));
  limiter.stop();
  EXPECT_EQ(fleet.count_allowed_checks(10, "budget=b"), 5);
}

TEST_F(LibraryTest, InvalidArgumentsAreNamedAndSpendNothing) {
  fleet.put_budget("b", make_nonrefilling_budget(1));
  const std::string too_long(513, 'k');
  const auto expect_invalid = [&](const Spend& spend, const CheckOptions& options,
                                  const char* expected_text) {
    expect_failure(limiter.check(spend, options).status, Code::kInvalid, expected_text);
  };
  expect_invalid({}, {}, "'budget'");
  expect_invalid({"b", too_long}, {}, "'key'");
  expect_invalid({.budget = "b", .cost = 0}, {}, "'cost'");
  expect_invalid({.budget = "b", .tier = "gold"}, {}, "'tier'");
  expect_invalid({.budget = "b", .keep = -1}, {}, "'keep'");
  expect_invalid({"b"}, {.wait = std::chrono::milliseconds::max()}, "'wait_ms'");
  expect_invalid({"b"}, {.hold = 0ms}, "'hold_ms'");
  expect_invalid({"b"}, {.peek = true, .reserve = true}, "'peek'");
  expect_failure(limiter.check_all({}).status, Code::kInvalid, "1 to 16");
  expect_failure(limiter.check_all(std::vector(17, Spend{"b"})).status, Code::kInvalid, "1 to 16");
  expect_failure(limiter.check({"nope"}).status, Code::kNotFound, "'nope'");
  expect_failure(limiter.settle("forged", 1), Code::kNotFound, "'ticket'");
  expect_failure(limiter.charge({"b"}, too_long), Code::kInvalid, "'id'");
  EXPECT_TRUE(limiter.check({"b"}).allowed);
  EXPECT_THROW(Limiter({.coordinator = "ftp://x"}), std::invalid_argument);
  EXPECT_THROW(Limiter({.coordinator = fleet.coordinator.get_url(), .expected_agents = 2}),
               std::invalid_argument);
}

TEST_F(LibraryTest, CallbackMayBlockOrThrow) {
  fleet.put_budget("b", {{"limit", 5}, {"enforcement", "exact"}});
  std::promise<bool> nested;
  limiter.check({"b"}, {}, [](const CheckResult&) { throw std::runtime_error("the caller's"); });
  limiter.check({"b"}, {}, [&](const auto&) { nested.set_value(limiter.check({"b"}).allowed); });
  EXPECT_TRUE(nested.get_future().get());
  limiter.stop();
}

TEST_F(LibraryTest, PendingCallbacksAreBounded) {
  constexpr int kMaxPendingCallbacks = 131'072;
  fleet.put_budget("b", {{"limit", 1'000'000}, {"enforcement", "exact"}});
  std::promise<void> release;
  const std::shared_future<void> released = release.get_future();
  const auto caller_thread = std::this_thread::get_id();
  bool denied = false;
  const auto callback = [&](const CheckResult& result) {
    if (std::this_thread::get_id() != caller_thread) return released.wait();
    denied = result.status.code == Code::kUnavailable;
  };
  int check_count = 0;
  for (; !denied && check_count < 2 * kMaxPendingCallbacks; ++check_count) {
    limiter.check({"b"}, {}, callback);
    // Waits for the earlier checks, so that the core's limit on pending checks is not reached.
    if (check_count % 1000 == 0) std::ignore = limiter.check({"b"});
  }
  release.set_value();
  limiter.stop();
  EXPECT_TRUE(denied);
  EXPECT_GT(check_count, kMaxPendingCallbacks);
}

TEST_F(LibraryTest, StopCompletesWaitingChecks) {
  drain_slow_budget();
  auto blocked =
      std::async(std::launch::async, [&] { return limiter.check({"slow"}, {.wait = 60s}); });
  ASSERT_TRUE(wait_until([&] { return limiter.metrics().contains("\nallot_parked_checks 1"); }));
  std::optional<CheckResult> callback_result;
  limiter.check({"slow"}, {.wait = 60s},
                [&](const CheckResult& result) { callback_result = result; });
  limiter.stop();
  ASSERT_TRUE(callback_result);
  EXPECT_EQ(callback_result->reason, Reason::kExhausted);
  EXPECT_EQ(blocked.get().reason, Reason::kExhausted);
  EXPECT_FALSE(limiter.ready());
  expect_failure(limiter.check({"slow"}).status, Code::kUnavailable, "stopping");
  expect_failure(limiter.charge({"slow"}), Code::kUnavailable, "stopping");
}

TEST_F(LibraryTest, StartupInOutageRequiresBudgetsFile) {
  fleet.coordinator.stop();
  Limiter without_budgets({.coordinator = fleet.coordinator.get_url()});
  EXPECT_FALSE(without_budgets.ready(20ms));
  EXPECT_EQ(without_budgets.check({"b"}).status.code, Code::kUnavailable);
  const std::string file =
      fleet.directory.write_file("b.yaml", "budgets: {b: {limit: 1, on_outage: allow}}");
  Limiter with_budgets(
      {.coordinator = fleet.coordinator.get_url(), .budgets_file = file, .expected_agents = 2});
  ASSERT_TRUE(with_budgets.ready(kTestTimeout));
  const CheckResult result = with_budgets.check({"b"});
  EXPECT_TRUE(result.allowed && result.degraded);
}

TEST(InstalledLibrary, ExampleBuildsAndRunsOutsideTheTree) {
  StandaloneDeployment fleet(0);
  fleet.put_budget("api", make_nonrefilling_budget(2));
  const std::string prefix = fleet.directory.get_path("prefix");
  const std::string source = fleet.directory.get_path("example");
  const std::string build = fleet.directory.get_path("build");
  std::filesystem::copy(ALLOT_EXAMPLE, source);
  for (const StringList& step : std::vector<StringList>{
           {ALLOT_CMAKE, "--install", ALLOT_BUILD, "--component", "library", "--prefix", prefix},
           {ALLOT_CMAKE, "-GNinja", "-S", source, "-B", build, "-DCMAKE_PREFIX_PATH=" + prefix,
            std::string("-DCMAKE_CXX_COMPILER=") + ALLOT_COMPILER,
            std::string("-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror ") + ALLOT_FLAGS},
           {ALLOT_CMAKE, "--build", build}}) {
    const CommandResult result = run_command(step);
    ASSERT_EQ(result.status, 0) << result.output;
  }
  const CommandResult example = run_command({build + "/example", fleet.coordinator.get_url()});
  EXPECT_EQ(example.status, 0);
  EXPECT_THAT(example.output, HasSubstr("allowed\nallowed\nrefused\n"));
}

}  // namespace
}  // namespace allot::test
