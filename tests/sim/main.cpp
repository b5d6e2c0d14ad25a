#include <fmt/core.h>
#include <fmt/os.h>

#include <CLI/CLI.hpp>

#include <format>
#include <print>

#include "common/process/program.h"
#include "tests/sim/chaos/chaos.h"
#include "tests/sim/report.h"

namespace allot::sim {
namespace {

struct Options {
  std::string file;
  std::uint64_t seed = 1;
  std::uint64_t seeds = 1;
  std::vector<std::string> only;
  bool json = false;
  std::string plot;
  bool faults = false;
  bool cluster = false;
  bool trace_hash = false;
};

std::vector<Scenario> select_scenarios(const Options& options) {
  std::vector<Scenario> scenarios = read_scenarios(options.file);
  if (options.only.empty()) return scenarios;
  std::vector<Scenario> selected;
  for (const std::string& name : options.only) {
    const auto found = std::ranges::find(scenarios, name, &Scenario::name);
    if (found == scenarios.end())
      throw std::runtime_error(std::format("--only: {} has no scenario {}", options.file, name));
    selected.push_back(*found);
  }
  return selected;
}

int run_scenarios(const Options& options) {
  const std::vector<Scenario> scenarios = select_scenarios(options);
  std::vector<ReportRow> rows;
  if (!options.json) std::print("{}", format_table_header());
  for (const Scenario& scenario : scenarios) {
    ReportRow& row = rows.emplace_back(scenario, run_scenario(scenario, options.seed));
    for (std::uint64_t n = 1; n < options.seeds; ++n)
      merge_worst_result(row.result, run_scenario(scenario, options.seed + n));
    if (!options.json) std::print("{}", format_table_row(row));
  }
  if (options.json) std::print("{}", to_json(rows));
  if (!options.plot.empty()) {
    auto file = fmt::output_file(options.plot);
    file.print("{}", to_svg(rows));
    file.close();
  }
  return 0;
}

int run_faults(const Options& options) {
  std::uint64_t failed_count = 0;
  for (std::uint64_t seed = options.seed; seed - options.seed < options.seeds; ++seed) {
    const ChaosResult result =
        run_chaos(seed, options.cluster ? Topology::kCluster : Topology::kStandalone);
    if (options.seeds == 1) std::print("{}", result.event_log);
    for (const std::string& violation : result.violations)
      std::print("seed {}: {}\n", seed, violation);
    failed_count += result.violations.empty() ? 0 : 1;
  }
  std::print("{} of {} runs met every guarantee\n", options.seeds - failed_count, options.seeds);
  return failed_count == 0 ? 0 : 1;
}

int print_trace_hashes(const Options& options) {
  const auto print_hash = [](std::string_view name, std::uint64_t seed, auto run_simulation) {
    TraceHash hash;
    run_simulation([&](Simulation& simulation) { simulation.events.trace_hash = &hash; });
    std::print("{} {} {:016x}\n", name, seed, hash.get());
  };
  const Topology topology = options.cluster ? Topology::kCluster : Topology::kStandalone;
  const auto scenarios = options.faults ? std::vector<Scenario>() : select_scenarios(options);
  for (std::uint64_t seed = options.seed; seed - options.seed < options.seeds; ++seed) {
    if (options.faults)
      print_hash("faults", seed, [&](auto prepare) { run_chaos(seed, topology, prepare); });
    for (const Scenario& scenario : scenarios)
      print_hash(scenario.name, seed, [&](auto prepare) { run_scenario(scenario, seed, prepare); });
  }
  return 0;
}

int run(int argc, char** argv) {
  Options options;
  CLI::App app(
      "Runs traffic through Allot's real cores and drivers, on a virtual clock and network.",
      "allot-sim");
  app.set_version_flag("--version", std::format("allot-sim {}", get_release_version()));
  auto* file = app.add_option("FILE", options.file, "Scenarios, as JSON");
  app.add_option("--seed", options.seed, "Fixes all that is random (default: 1)")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--seeds", options.seeds,
                 "Runs this many seeds, and reports the worst of each figure")
      ->check(CLI::Range(1, 100'000'000));
  app.add_option("--only", options.only, "Runs only this scenario; may be repeated")
      ->allow_extra_args(false)
      ->needs(file);
  app.add_flag("--json", options.json, "Prints JSON instead of a table")->needs(file);
  app.add_option("--plot", options.plot, "Draws offered, admitted and limit over time")
      ->type_name("FILE.svg")
      ->needs(file);
  auto* faults = app.add_flag("--faults", options.faults,
                              "Instead of FILE: budgets, traffic and faults chosen by the seed")
                     ->excludes(file);
  app.add_flag("--cluster", options.cluster, "With one to four coordinators that share a store")
      ->needs(faults);
  app.add_flag("--trace-hash", options.trace_hash,
               "Prints only a hash of each run's frames, commits and decisions");
  CLI11_PARSE(app, argc, argv);
  if (!options.faults && options.file.empty())
    throw std::runtime_error("give a FILE of scenarios, or --faults (see --help)");
  if (options.trace_hash) return print_trace_hashes(options);
  return options.faults ? run_faults(options) : run_scenarios(options);
}

}  // namespace
}  // namespace allot::sim

int main(int argc, char** argv) {
  return allot::run_main([=] { return allot::sim::run(argc, argv); });
}
