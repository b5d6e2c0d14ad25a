#pragma once

#include <span>
#include <string>

#include "tests/sim/scenario_run.h"

namespace allot::sim {

struct ReportRow {
  Scenario scenario;
  ScenarioResult result;
};

// Keeps the worse value of each metric, and the samples of `worst`.
void merge_worst_result(ScenarioResult& worst, const ScenarioResult& other);

std::string format_table_header();
std::string format_table_row(const ReportRow& row);
std::string to_json(std::span<const ReportRow> rows);
// One chart for each row: offered, admitted and the limit over time.
std::string to_svg(std::span<const ReportRow> rows);

}  // namespace allot::sim
