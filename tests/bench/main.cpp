
#include <CLI/CLI.hpp>

#include <algorithm>
#include <print>

#include "tests/bench/cases/cases.h"
#include "tests/bench/system_resources.h"

namespace allot::bench {
namespace {

struct Benchmark {
  const char* name = nullptr;
  ResultRows (*run)(int seconds) = nullptr;
  bool run_once = false;  // Too long to repeat.
};

// Scale comes last because it leaves this process large, and so slow to fork.
constexpr auto kBenchmarks = std::to_array<Benchmark>({
    {"http", benchmark_http},
    {"pipelined", benchmark_pipelining},
    {"overrides", benchmark_overrides},
    {"refusals", benchmark_denials},
    {"resp", benchmark_resp},
    {"quiet", benchmark_cold_keys},
    {"hourly", benchmark_hourly_limit},
    {"cluster", benchmark_cluster},
    {"envoy", benchmark_envoy},
    {"latency", benchmark_latency},
    {"library", benchmark_library},
    {"failover", benchmark_failover, true},
    {"memory", benchmark_memory, true},
    {"stalls", benchmark_stalls, true},
    {"idle", benchmark_idle, true},
    {"scale", benchmark_scale, true},
});

struct Settings {
  std::vector<std::string> benchmark_names;
  int seconds = 1;
  int repeats = 3;
};

bool run_benchmark(const Benchmark& benchmark, const Settings& settings) try {
  pin_to_load_core();
  std::vector<ResultRows> repeats(benchmark.run_once ? 1 : settings.repeats);
  std::ranges::generate(repeats, [&] { return benchmark.run(settings.seconds); });
  for (const ResultRow& row : select_median_rows(repeats)) print_row(row);
  return true;
} catch (const std::exception& error) {
  std::print(stderr, "The benchmark {} failed: {}\n", benchmark.name, error.what());
  return false;
}

int run_benchmarks(const Settings& settings) {
  print_table_header();
  bool succeeded = true;
  for (const Benchmark& benchmark : kBenchmarks) {
    if (std::ranges::count(settings.benchmark_names, benchmark.name) > 0)
      succeeded = run_benchmark(benchmark, settings) && succeeded;
  }
  return succeeded ? 0 : 1;
}

}  // namespace
}  // namespace allot::bench

int main(int argc, char** argv) {
  allot::bench::Settings settings;
  for (const auto& benchmark : allot::bench::kBenchmarks)
    settings.benchmark_names.emplace_back(benchmark.name);
  CLI::App app(
      "Runs Allot and its baselines, and prints a Markdown table. Exits 1 if a benchmark could not "
      "run or a decision was wrong; a missed target is only marked.");
  app.add_option("rows", settings.benchmark_names, "Run only these")
      ->check(CLI::IsMember(std::vector(settings.benchmark_names)));
  app.add_option("--seconds", settings.seconds, "How long each load lasts")
      ->check(CLI::Range(1, 10))
      ->capture_default_str();
  app.add_option("--repeats", settings.repeats,
                 "Show the median of this many runs; benchmarks after `library` run once")
      ->check(CLI::Range(1, 99))
      ->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  return allot::bench::run_benchmarks(settings);
}
