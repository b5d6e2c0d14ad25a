#include "tests/support/cluster_deployment.h"

#include <format>
#include <numeric>

#include "tests/bench/cases/cases.h"
#include "tests/bench/system_under_test.h"
#include "tests/support/load_generator.h"

namespace allot::bench {
namespace {

using namespace std::chrono_literals;
using test::ClusterDeployment;
using test::LoadGenerator;
using test::MemberServer;
using Kind = LoadGenerator::Response::Kind;
using Values = std::vector<double>;

constexpr int kHotBucketRate = 400;

// Three coordinators and the agents on the servers' core, and three etcd nodes on the load's.
std::unique_ptr<ClusterDeployment> start_cluster(int agents, const StringList& agent_flags = {}) {
  auto cluster = std::make_unique<ClusterDeployment>(
      test::ClusterConfig{.etcd = {.node_count = 3}, .coordinator_count = 0});
  const ScopedServerAffinity pinned;
  for (int n = 0; n < 3; ++n) cluster->add_coordinator();
  cluster->start_coordinators();
  for (int n = 0; n < agents; ++n) cluster->add_agent(agent_flags);
  require_true(cluster->wait_for_balance() && cluster->wait_for_links(),
               "the cluster did not form");
  return cluster;
}

double compute_sum(const Values& values) { return std::reduce(values.begin(), values.end()); }

// In percent.
double compute_max_deviation(const Values& values) {
  const double mean = compute_sum(values) / static_cast<double>(values.size());
  const auto [min, max] = std::ranges::minmax(values);
  return 100 * std::max(mean - min, max - mean) / mean;
}

// The cumulative CPU seconds and lease requests of the cluster's processes.
struct ResourceUsage {
  explicit ResourceUsage(ClusterDeployment& cluster)
      : agent_cpu(read_cpu_seconds(cluster.agents[0].get_process().get_pid())) {
    for (MemberServer& coordinator : cluster.coordinators) {
      cpu.push_back(read_cpu_seconds(coordinator.get_process().get_pid()));
      lease_requests.push_back(coordinator.read_metric("allot_lease_requests_total"));
    }
    for (std::size_t node = 0; node < cluster.etcd.size(); ++node)
      etcd_cpu += read_cpu_seconds(cluster.etcd.get_pid(node));
  }

  void subtract(const ResourceUsage& earlier) {
    agent_cpu -= earlier.agent_cpu;
    etcd_cpu -= earlier.etcd_cpu;
    std::ranges::transform(cpu, earlier.cpu, cpu.begin(), std::minus());
    std::ranges::transform(lease_requests, earlier.lease_requests, lease_requests.begin(),
                           std::minus());
  }

  double agent_cpu;
  double etcd_cpu = 0;
  Values cpu;  // Of each coordinator.
  Values lease_requests;
};

// The same load on a cluster and on a standalone coordinator with SQLite.
struct HourlyComparison {
  [[nodiscard]] ResultRow make_time_row(std::string label) const {
    const auto get_elapsed_us = [](const Measurement& measurement) {
      return 1e6 * measurement.seconds / measurement.decision_count;
    };
    return {std::move(label), get_elapsed_us(clustered),  "µs elapsed", make_ratio_target(2),
            "SQLite",         get_elapsed_us(standalone), clustered};
  }
  [[nodiscard]] ResultRow make_etcd_row(const std::string& label) const {
    return {label + ": etcd's three nodes", 1e6 * usage.etcd_cpu / clustered.decision_count,
            "µs CPU"};
  }

  Measurement standalone;
  Measurement clustered;
  ResourceUsage usage;
};

HourlyComparison compare_hourly_load(const RespLoad& load, int seconds) {
  const Measurement standalone = SystemUnderTest(kHourlyLimit).measure_resp(load, seconds);
  const int port = test::allocate_port();
  const auto cluster = start_cluster(1, {"--resp-listen", std::format("127.0.0.1:{}", port)});
  cluster->put_budget("api", make_budget_json(kHourlyLimit));
  const double checks =
      calibrate_command_count(port, SystemUnderTest::get_check_command(), load, seconds);
  const ResourceUsage before(*cluster);
  Measurement clustered =
      run_redis_benchmark(port, SystemUnderTest::get_check_command(), load, checks);
  ResourceUsage usage(*cluster);
  usage.subtract(before);
  clustered.coordinator_cpu_seconds = compute_sum(usage.cpu);
  clustered.cpu_seconds = usage.agent_cpu + compute_sum(usage.cpu);
  const test::AgentServer& agent = cluster->agents[0];
  require_true(agent.read_metric("allot_decisions_degraded_total") +
                       agent.read_metric("allot_denials_total") ==
                   0,
               "checks under the limit were degraded or denied");
  return {standalone, clustered, usage};
}

// Returns the time from `signal` until `victim` has exited and every shard allows a check again.
double measure_failover_ms(ClusterDeployment& cluster, MemberServer& victim, int signal) {
  const StringList probes = test::make_queries_across_shards("probe", 64);
  const auto is_allowed = [&](const std::string& probe) {
    return cluster.agents[0].check(probe).status == 200;
  };
  const Stopwatch stopwatch;
  victim.stop(signal);
  require_true(test::wait_until([&] { return std::ranges::all_of(probes, is_allowed); }),
               "the shards were never served again");
  return 1000 * stopwatch.get_seconds();
}

double count_responses(const std::deque<LoadGenerator>& loads,
                       LoadGenerator::Clock::time_point from,
                       LoadGenerator::Clock::time_point until,
                       const std::function<bool(Kind)>& predicate) {
  std::ptrdiff_t total = 0;
  for (const LoadGenerator& load : loads) {
    require_true(load.unexpected_status_count + load.dropped_count == 0,
                 "a check was not answered");
    total += std::ranges::count_if(load.get_responses(from),
                                   [&](const LoadGenerator::Response& response) {
                                     return response.sent_at < until && predicate(response.kind);
                                   });
  }
  return static_cast<double>(total);
}

ResultRows measure_rolling_restart(ClusterDeployment& cluster) {
  cluster.put_budget("daily", {{"limit", 1'000'000}, {"per", "1d"}, {"per_key", true}});
  cluster.put_budget("unreachable", {{"limit", 1'000'000}, {"per_key", true}});
  std::deque<LoadGenerator> loads;
  for (const char* budget : {"probe", "daily", "unreachable"})
    loads.emplace_back(cluster.agents[1], test::make_queries_across_shards(budget, 16));
  std::this_thread::sleep_for(1s);
  double max_failover_ms = 0;
  for (MemberServer& coordinator : cluster.coordinators) {
    max_failover_ms = std::max(max_failover_ms, measure_failover_ms(cluster, coordinator, SIGTERM));
    const ScopedServerAffinity pinned;
    coordinator.start();
    require_true(cluster.wait_for_balance(), "the shards were not rebalanced");
  }
  const double failed_count = count_responses(loads, {}, LoadGenerator::Clock::now(),
                                              [](Kind kind) { return kind != Kind::kAllowed; });
  return {{"SIGTERM of a coordinator: its shards are served again", max_failover_ms, "ms",
           make_value_target(500)},
          {"SIGTERM and restart of all three: degraded or denied", failed_count, "checks",
           make_value_target(0)}};
}

// In percent.
double compute_lost_rate_percent(const std::deque<LoadGenerator>& loads,
                                 LoadGenerator::Clock::time_point from,
                                 std::chrono::duration<double> length) {
  const auto is_allowed = [](Kind kind) {
    return kind == Kind::kAllowed || kind == Kind::kDegraded;
  };
  const auto until = from + std::chrono::duration_cast<LoadGenerator::Clock::duration>(length);
  return std::max(0.0, 100 - (100 * count_responses(loads, from, until, is_allowed) /
                              kHotBucketRate / length.count()));
}

ResultRows measure_crash(ClusterDeployment& cluster) {
  cluster.put_budget("hot", {{"limit", kHotBucketRate}});
  const ResourceUsage before(cluster);
  std::deque<LoadGenerator> loads;
  for (const test::AgentServer& agent : cluster.agents) loads.emplace_back(agent, "budget=hot");
  std::this_thread::sleep_for(3s);
  ResourceUsage usage(cluster);
  usage.subtract(before);
  MemberServer& owner = cluster.coordinators[std::ranges::max_element(usage.lease_requests) -
                                             usage.lease_requests.begin()];

  const auto killed = LoadGenerator::Clock::now();
  const double served_ms = measure_failover_ms(cluster, owner, SIGKILL);
  std::this_thread::sleep_for(2s);
  const auto ended = LoadGenerator::Clock::now();
  require_true(
      count_responses(loads, killed, ended, [](Kind kind) { return kind == Kind::kDegraded; }) > 0,
      "the killed coordinator did not own the hot bucket");
  double worst = 0;
  for (auto from = killed; from + 1s < ended; from += 100ms)
    worst = std::max(worst, compute_lost_rate_percent(loads, from, 1s));
  return {{"kill -9 of a coordinator: its shards are served again", served_ms / 1000, "s",
           make_value_target(5)},
          {"kill -9: rate that a hot bucket loses",
           compute_lost_rate_percent(loads, killed, ended - killed), "%", make_value_target(10)},
          {"kill -9: the same in its worst second", worst, "%"}};
}

}  // namespace

ResultRows benchmark_cluster(int seconds) {
  const HourlyComparison narrow = compare_hourly_load(kColdKeyLoad, seconds);
  const HourlyComparison wide = compare_hourly_load(
      {.key_count = kColdKeyLoad.key_count, .connection_count = 4 * kConnectionCount}, seconds);
  const std::string label = "Three coordinators, hourly budget";
  return {
      narrow.make_time_row(label),
      make_cpu_row(label + ", without etcd's CPU", narrow.clustered, "SQLite", narrow.standalone),
      narrow.make_etcd_row(label),
      {label + ": largest deviation from a third of the lease requests",
       compute_max_deviation(narrow.usage.lease_requests), "%", make_value_target(20)},
      {label + ": largest deviation from a third of the CPU",
       compute_max_deviation(narrow.usage.cpu), "%", make_value_target(20)},
      wide.make_time_row(label + ", 200 connections"),
      wide.make_etcd_row(label + ", 200 connections")};
}

ResultRows benchmark_failover(int /*seconds*/) {
  const auto cluster = start_cluster(2);
  cluster->put_budget("probe", {{"limit", 1'000'000}, {"per_key", true}, {"enforcement", "exact"}});
  ResultRows rows = measure_rolling_restart(*cluster);
  std::ranges::move(measure_crash(*cluster), std::back_inserter(rows));
  return rows;
}

}  // namespace allot::bench
