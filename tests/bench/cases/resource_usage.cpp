#include <future>

#include "tests/bench/baseline_server.h"
#include "tests/bench/cases/cases.h"
#include "tests/bench/system_under_test.h"

namespace allot::bench {
namespace {

using namespace std::chrono_literals;

constexpr BenchmarkLimit kDailyLimit{.limit = 10,
                                     .period_seconds = 86'400};  // No key refills during a run.
constexpr BenchmarkLimit kShortLivedLimit{.limit = 4,
                                          .period_seconds = 4};  // Each key is kept for a second.
constexpr int kManyBudgets = 10'000;
constexpr double kMillion = 1e6;
constexpr RespLoad kNewKeys{.key_count = 2'000'000'000, .unique_keys = true};
// With so few checks in flight, high latency indicates a stall and not queueing.
constexpr RespLoad kProbe{
    .key_count = kNewKeys.key_count, .connection_count = 4, .unique_keys = true};

Measurement create_keys(SystemUnderTest& allot, const RespLoad& load) {
  return allot.measure_load([&] {
    return run_redis_benchmark(allot.resp_port, SystemUnderTest::get_check_command(), load,
                               kMillion);
  });
}

double measure_redis_bytes_per_key() {
  const BaselineServer redis(BaselineServer::Kind::kRedis, kDailyLimit);
  const StringList command = redis.load_check_script();
  const double before = read_resident_bytes(redis.get_pid());
  run_redis_benchmark(redis.get_port(), command, kNewKeys, kMillion);
  return (read_resident_bytes(redis.get_pid()) - before) / std::stod(redis.run_command({"DBSIZE"}));
}

double measure_restart_seconds(test::Server& coordinator) {
  const double keys = coordinator.read_metric("allot_keys");
  require_true(coordinator.stop() == 0, "the coordinator did not stop cleanly");
  const ScopedServerAffinity pinned;
  const Stopwatch stopwatch;
  coordinator.start();
  const double seconds = stopwatch.get_seconds();
  require_true(coordinator.read_metric("allot_keys") == keys, "a restart lost keys");
  return seconds;
}

ResultRow make_stall_row(const std::string& activity, const Measurement& measurement) {
  return {"Longest check " + activity,
          measurement.latency->max / 1000,
          "ms",
          make_value_target(10),
          "",
          0,
          measurement};
}

// Measures latency while this thread repeats `operation`.
ResultRow measure_stall_during(const std::string& activity, SystemUnderTest& allot, int seconds,
                               const std::function<void()>& operation) {
  auto probe = std::async(std::launch::async, [&] { return allot.measure_resp(kProbe, seconds); });
  while (probe.wait_for(100ms) != std::future_status::ready) operation();
  return make_stall_row(activity, probe.get());
}

void list_budgets(const test::Server& coordinator) {
  test::Json page = coordinator.get("/v1/budgets").parse_json();
  while (!page.at("next").is_null()) {
    page = coordinator.get("/v1/budgets?after=" + page["next"].get<std::string>()).parse_json();
  }
}

void scrape_metrics(const test::Server& server) {
  require_true(server.get("/metrics").status == 200, "a scrape failed");
}

// Making a budget persistent scans all keys for its buckets, and writes them to the store.
ResultRow measure_persistence_stall(SystemUnderTest& allot, int seconds) {
  int keys = 0;
  return measure_stall_during(
      "during changes that make a budget persistent, among a million keys", allot, seconds, [&] {
        allot.get_deployment().put_budget("slowing", make_budget_json(kShortLivedLimit));
        require_true(allot.get_agent().count_allowed_queries(
                         {"budget=slowing&key=" + std::to_string(++keys)}) == 1,
                     "a check was denied");
        allot.get_deployment().put_budget("slowing", make_budget_json(kDailyLimit));
      });
}

// Measures latency until the file is applied and the agent has received every override.
ResultRow measure_overrides_stall(SystemUnderTest& allot) {
  constexpr int kOverrides = 500'000;
  const std::string file =
      write_budgets_file(allot.get_deployment(),
                         {{"other-0", make_budget_with_overrides(kShortLivedLimit, kOverrides)}});
  auto applying = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(100ms);
    apply_budgets_file(allot.get_deployment(), file);
    std::this_thread::sleep_for(1s);
  });
  Measurement worst{.latency = LatencySummary()};
  while (applying.wait_for(0s) != std::future_status::ready) {
    const Measurement measurement = create_keys(allot, kProbe);
    if (measurement.latency->max > worst.latency->max) worst = measurement;
  }
  applying.get();
  return make_stall_row("while applying 500,000 overrides", worst);
}

}  // namespace

ResultRows benchmark_memory(int /*seconds*/) {
  SystemUnderTest allot(kDailyLimit);
  test::Server& coordinator = allot.get_coordinator();
  const double before = read_resident_bytes(coordinator.get_process().get_pid());
  create_keys(allot, kNewKeys);
  const double grown = read_resident_bytes(coordinator.get_process().get_pid()) - before;
  return {{"Coordinator memory, a million persisted 15-byte keys",
           grown / coordinator.read_metric("allot_keys"), "B a key", make_value_target(64), "Redis",
           measure_redis_bytes_per_key()},
          {"Start-up with a million persisted keys", measure_restart_seconds(coordinator), "s"}};
}

ResultRows benchmark_stalls(int seconds) {
  SystemUnderTest growing(kDailyLimit);
  ResultRows rows{
      make_stall_row("during growth to a million keys, with store writes",
                     create_keys(growing, kProbe)),
      measure_persistence_stall(growing, seconds),
      make_stall_row("during sweeps",
                     SystemUnderTest(kShortLivedLimit).measure_resp(kProbe, seconds + 2))};
  SystemUnderTest allot(kShortLivedLimit, {.extra_budget_count = kManyBudgets});
  rows.push_back(measure_stall_during("during scrapes of 10,000 budgets", allot, seconds, [&] {
    scrape_metrics(allot.get_agent());
    scrape_metrics(allot.get_coordinator());
  }));
  int limit = 0;
  rows.push_back(measure_stall_during("during changes among 10,000 budgets", allot, seconds, [&] {
    allot.get_deployment().put_budget("other-0", {{"limit", ++limit}, {"per_key", true}});
  }));
  rows.push_back(measure_stall_during("during listings of 10,000 budgets", allot, seconds,
                                      [&] { list_budgets(allot.get_coordinator()); }));
  rows.push_back(measure_overrides_stall(allot));
  return rows;
}

ResultRows benchmark_idle(int seconds) {
  SystemUnderTest allot(kShortLivedLimit, {.extra_budget_count = 100});
  const pid_t agent = allot.get_agent().get_process().get_pid();
  std::this_thread::sleep_for(1s);
  const double before = read_cpu_seconds(agent);
  const Stopwatch stopwatch;
  std::this_thread::sleep_for(seconds * 5s);
  const double percent = 100 * (read_cpu_seconds(agent) - before) / stopwatch.get_seconds();
  return {{"An idle agent with 100 budgets: memory", read_resident_bytes(agent) / 1e6, "MB",
           make_value_target(20)},
          {"An idle agent with 100 budgets: CPU", percent, "% of a core", make_value_target(0.1)}};
}

}  // namespace allot::bench
