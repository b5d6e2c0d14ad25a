#include "tests/bench/system_under_test.h"

#include <format>

namespace allot::bench {
namespace {

using test::Json;

std::string format_loopback_address(int port) { return std::format("127.0.0.1:{}", port); }

}  // namespace

Json make_budget_json(const BenchmarkLimit& limit) {
  return {
      {"limit", limit.limit}, {"per", std::format("{}s", limit.period_seconds)}, {"per_key", true}};
}

std::unique_ptr<test::StandaloneDeployment> start_coordinator() {
  const ScopedServerAffinity pinned;
  return std::make_unique<test::StandaloneDeployment>(0);
}

Json make_budget_with_overrides(const BenchmarkLimit& limit, int count) {
  Json budget = make_budget_json(limit);
  for (int n = 1; n <= count; ++n) budget["overrides"][std::format("customer-{}", n)]["limit"] = n;
  return budget;
}

std::string write_budgets_file(test::StandaloneDeployment& fleet, const Json& budgets) {
  return fleet.directory.write_file("budgets.json", Json{{"budgets", budgets}}.dump());
}

void apply_budgets_file(const test::StandaloneDeployment& fleet, const std::string& file) {
  const test::CommandResult applied =
      test::run_allotctl(fleet.coordinator.get_url(), {"apply", file});
  require_true(applied.status == 0, applied.output);
}

SystemUnderTest::SystemUnderTest(const BenchmarkLimit& limit, const Options& options)
    : limit_(limit) {
  add_budgets(options);
  if (options.with_network_delay) proxy_.emplace(get_coordinator().port, kOneWayDelay);
  const ScopedServerAffinity pinned;
  const Stopwatch stopwatch;
  deployment_->add_agent({"--resp-listen", format_loopback_address(resp_port), "--envoy-listen",
                          format_loopback_address(envoy_port)},
                         proxy_ ? proxy_->get_url() : "");
  startup_seconds_ = stopwatch.get_seconds();
}

void SystemUnderTest::add_budgets(const Options& options) {
  Json api = make_budget_with_overrides(limit_, options.override_count);
  api["envoy"] = Json::parse(R"({"domain": "edge", "descriptor": [{"key": "user"}]})");
  Json budgets;
  budgets["api"] = std::move(api);
  for (int n = 0; n < options.extra_budget_count; ++n) {
    budgets[std::format("other-{}", n)] = make_budget_json(limit_);
  }
  apply_budgets_file(*deployment_, write_budgets_file(*deployment_, budgets));
}

Measurement SystemUnderTest::measure_load(const std::function<Measurement()>& load) {
  const double agent_before = read_cpu_seconds(get_agent().get_process().get_pid());
  const double coordinator_before = read_cpu_seconds(get_coordinator().get_process().get_pid());
  Measurement measurement = load();
  measurement.coordinator_cpu_seconds =
      read_cpu_seconds(get_coordinator().get_process().get_pid()) - coordinator_before;
  measurement.cpu_seconds = read_cpu_seconds(get_agent().get_process().get_pid()) - agent_before +
                            measurement.coordinator_cpu_seconds;
  verify_decisions(measurement);
  return measurement;
}

Measurement SystemUnderTest::measure_resp(const RespLoad& load, int seconds) {
  const double count = calibrate_command_count(resp_port, get_check_command(), load, seconds);
  return measure_load(
      [&] { return run_redis_benchmark(resp_port, get_check_command(), load, count); });
}

double SystemUnderTest::read_decision_count(const std::string& result) {
  return get_agent().read_metric("allot_decisions_total", std::format("result=\"{}\"", result));
}

// A load with `exceeds_limit` uses one key. Any other load stays below the limit of each key.
void SystemUnderTest::verify_decisions(const Measurement& measurement) {
  const double allowed = read_decision_count("allowed");
  const double denied = read_decision_count("denied");
  const double degraded = get_agent().read_metric("allot_decisions_degraded_total");
  const std::string counts = std::format("{} answered; {} allowed, {} denied, {} degraded",
                                         measurement.decision_count, allowed, denied, degraded);
  require_true(degraded == 0 && allowed + denied >= measurement.decision_count, counts);
  if (!limit_.exceeds_limit) return require_true(denied == 0, "denied under the limit: " + counts);
  const auto bound = [&](double seconds) {
    return static_cast<double>(limit_.limit) *
           (1 + seconds / static_cast<double>(limit_.period_seconds));
  };
  require_true(allowed <= bound(uptime_.get_seconds()), "over B + R*T: " + counts);
  require_true(allowed >= 0.9 * bound(measurement.seconds), "far under B + R*T: " + counts);
}

}  // namespace allot::bench
