#include <benchmark/benchmark.h>

#include <atomic>

#include "agent/include/allot/limiter.h"
#include "tests/bench/cases/cases.h"
#include "tests/bench/system_under_test.h"

namespace allot::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t kUnreachableLimit = 1'000'000'000;

// Captures the result instead of printing it.
class CapturingReporter final : public benchmark::BenchmarkReporter {
 public:
  bool ReportContext(const Context&) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    nanoseconds = runs.front().GetAdjustedCPUTime();
  }
  double nanoseconds = 0;
};

// Returns the CPU time of one call to `decide`, including the limiter's background thread. `decide`
// returns whether its decision was correct.
double measure_nanoseconds(int seconds, auto decide) {
  std::int64_t wrong_count = 0;
  const auto body = [&](benchmark::State& state) {
    for ([[maybe_unused]] auto iteration : state) wrong_count += decide() ? 0 : 1;
  };
  benchmark::RegisterBenchmark("decide", body)->MeasureProcessCPUTime()->MinTime(seconds * 0.25);
  CapturingReporter reporter;
  benchmark::RunSpecifiedBenchmarks(&reporter, "decide");
  benchmark::ClearRegisteredBenchmarks();
  require_true(wrong_count == 0, std::to_string(wrong_count) + " decisions were wrong or degraded");
  return reporter.nanoseconds;
}

// Refills one token per nanosecond. The state is the time at which the bucket will be full.
class AtomicBucket {
 public:
  bool try_take_token() {
    const std::int64_t now = std::chrono::steady_clock::now().time_since_epoch().count();
    std::int64_t seen = full_at_.load(std::memory_order_relaxed);
    for (;;) {
      const std::int64_t next = std::max(seen, now) + 1;
      if (next - now > kUnreachableLimit) return false;
      if (full_at_.compare_exchange_weak(seen, next)) return true;
    }
  }

 private:
  std::atomic<std::int64_t> full_at_ = 0;
};

bool is_allowed(const CheckResult& result) { return result.allowed && !result.degraded; }

ResultRow make_in_process_row(const std::string& label, double value, std::string baseline,
                              double baseline_value, PerformanceTarget target = {}) {
  return {"In process: " + label, value, "ns CPU", target, std::move(baseline), baseline_value};
}

double measure_check(Limiter& limiter, const std::string& budget, int seconds) {
  return measure_nanoseconds(seconds, [&] { return is_allowed(limiter.check({budget})); });
}

double measure_settle(Limiter& limiter, const std::string& budget, int seconds) {
  return measure_nanoseconds(seconds, [&] {
    const CheckResult result = limiter.check({budget}, {.reserve = true, .hold = 200ms});
    return is_allowed(result) && limiter.settle(result.ticket, 1).ok();
  });
}

double measure_denial(Limiter& limiter, int seconds) {
  require_true(is_allowed(limiter.check({"drained"})), "the only token was denied");
  return measure_nanoseconds(seconds, [&] {
    const CheckResult result = limiter.check({"drained"});
    return result.reason == CheckResult::Reason::kExhausted && !result.degraded;
  });
}

}  // namespace

ResultRows benchmark_library(int seconds) {
  const auto fleet = start_coordinator();
  const StringList windows{"fixed_window", "sliding_window", "sliding_log"};
  for (const std::string& kind : windows)
    fleet->put_budget(kind, {{"limit", kUnreachableLimit}, {"kind", kind}});
  for (const char* name : {"a", "b", "c"}) fleet->put_budget(name, {{"limit", kUnreachableLimit}});
  fleet->put_budget("held", {{"limit", kUnreachableLimit}, {"kind", "concurrency"}});
  fleet->put_budget("drained", {{"limit", 1}, {"per", "1h"}});
  Limiter limiter({.coordinator = fleet->coordinator.get_url()});
  require_true(limiter.ready(test::kTestTimeout), "the limiter is not ready");

  AtomicBucket atomic_bucket;
  const double atomic_ns =
      measure_nanoseconds(seconds, [&] { return atomic_bucket.try_take_token(); });
  const Limiter::Bucket bucket = limiter.bucket("a");
  const double handle_ns = measure_nanoseconds(seconds, [&] { return is_allowed(bucket.check()); });
  const double by_name_ns = measure_check(limiter, "a", seconds);
  ResultRows rows{
      make_in_process_row("hot token bucket, by handle", handle_ns, "atomic bucket", atomic_ns,
                          make_ratio_target(2)),
      make_in_process_row("hot token bucket, by name", by_name_ns, "atomic bucket", atomic_ns)};
  const auto add_row = [&](const std::string& label, double cost, PerformanceTarget target = {}) {
    rows.push_back(make_in_process_row(label, cost, "by name", by_name_ns, target));
  };
  for (const std::string& kind : windows) {
    add_row('`' + kind + '`', measure_check(limiter, kind, seconds), make_ratio_target(2));
  }
  const std::array<Spend, 3> three{{{"a"}, {"b"}, {"c"}}};
  add_row("three budgets",
          measure_nanoseconds(seconds, [&] { return is_allowed(limiter.check_all(three)); }),
          make_ratio_target(3));
  add_row("denial", measure_denial(limiter, seconds), make_ratio_target(2));
  // These are two calls each, so they have no target.
  add_row("reserve and settle", measure_settle(limiter, "a", seconds));
  add_row("`concurrency`, check and settle", measure_settle(limiter, "held", seconds));
  return rows;
}

}  // namespace allot::bench
