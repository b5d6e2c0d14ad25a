#include "tests/sim/report.h"

#include <nlohmann/json.hpp>

#include <format>

namespace allot::sim {

void merge_worst_result(ScenarioResult& worst, const ScenarioResult& other) {
  for (const auto metric : {&ScenarioResult::admitted_ratio, &ScenarioResult::static_split_ratio,
                            &ScenarioResult::admitted_fraction, &ScenarioResult::local_fraction}) {
    worst.*metric = std::min(worst.*metric, other.*metric);
  }
  for (const auto metric : {&ScenarioResult::excess, &ScenarioResult::unfairness,
                            &ScenarioResult::lease_request_rate}) {
    worst.*metric = std::max(worst.*metric, other.*metric);
  }
  worst.starved_agent_count = std::max(worst.starved_agent_count, other.starved_agent_count);
}

std::string format_table_header() {
  return std::format("{:<18}{:>9}{:>12}{:>12}{:>12}{:>8}{:>9}{:>8}{:>9}{:>8}\n", "scenario",
                     "checks", "of offered", "of central", "even split", "excess", "local",
                     "spread", "starved", "asks/s");
}

std::string format_table_row(const ReportRow& row) {
  const ScenarioResult& result = row.result;
  return std::format(
      "{:<18}{:>9}{:>11.2f}%{:>11.2f}%{:>11.2f}%{:>8g}{:>8.2f}%{:>7.1f}%{:>9}{:>8.1f}\n",
      row.scenario.name, result.check_count, 100 * result.admitted_fraction,
      100 * result.admitted_ratio, 100 * result.static_split_ratio, result.excess,
      100 * result.local_fraction, 100 * (result.unfairness - 1), result.starved_agent_count,
      result.lease_request_rate);
}

std::string to_json(std::span<const ReportRow> rows) {
  nlohmann::ordered_json all = nlohmann::ordered_json::object();
  for (const auto& [scenario, result] : rows) {
    all[scenario.name] = {{"admitted", result.admitted_ratio},
                          {"excess", result.excess},
                          {"local", result.local_fraction},
                          {"checks", result.check_count},
                          {"of_offered", result.admitted_fraction},
                          {"even_split", result.static_split_ratio},
                          {"spread", result.unfairness - 1},
                          {"starved", result.starved_agent_count},
                          {"asks_per_second", result.lease_request_rate}};
  }
  return all.dump(2) + "\n";
}

}  // namespace allot::sim
