#include "tests/bench/result_table.h"

#include <algorithm>
#include <format>
#include <print>

namespace allot::bench {
namespace {

using enum PerformanceTarget::Kind;

std::string format_number(double value) {
  return value >= 100 ? std::format("{:.0f}", value) : std::format("{:.3g}", value);
}

std::string format_rate(const std::optional<Measurement>& measurement) {
  return measurement
             ? format_number(measurement->decision_count / measurement->seconds / 1000) + "k"
             : "";
}

std::string format_percentiles(const std::optional<Measurement>& measurement) {
  if (!measurement || !measurement->latency) return "";
  const LatencySummary& latency = *measurement->latency;
  return std::format("{:.0f} / {:.0f} / {:.0f}", latency.p50, latency.p99, latency.p999);
}

std::string format_value(const ResultRow& row) {
  std::string text = format_number(row.value) + ' ' + row.unit;
  if (!row.measurement || row.value != row.measurement->get_cpu_us()) return text;
  const double fraction = row.measurement->coordinator_cpu_seconds / row.measurement->cpu_seconds;
  return fraction < 0.05 ? text : std::format("{} ({:.0f}% coordinator)", text, 100 * fraction);
}

std::string format_baseline(const ResultRow& row) {
  return row.baseline.empty() ? "" : row.baseline + ": " + format_number(row.baseline_value);
}

std::string format_ratio(const ResultRow& row) {
  if (row.baseline.empty()) return "";
  if (row.get_score() < 1 && row.target.kind != kMaxRatio) {
    return std::format("{:.2f}× less", 1 / row.get_score());
  }
  return std::format("{:.2f}× as much", row.get_score());
}

std::string format_target(const ResultRow& row) {
  const std::string bound = format_number(row.target.bound);
  switch (row.target.kind) {
    case kMinSpeedup:
      return row.target.bound == 1 ? "less" : bound + "× less";
    case kMaxRatio:
      return "at most " + bound + "×";
    case kMaxValue:
      return "at most " + bound;
    default:
      return "";
  }
}

const char* format_result(const ResultRow& row) {
  const auto [kind, bound] = row.target;
  if (kind == kNone) return "";
  const double measured = kind == kMaxValue ? row.value : row.get_score();
  return (kind == kMinSpeedup ? measured * bound < 1 : measured <= bound) ? "met" : "**missed**";
}

}  // namespace

ResultRow make_cpu_row(std::string label, const Measurement& measurement, std::string baseline,
                       const Measurement& baseline_measurement, PerformanceTarget target) {
  return {std::move(label),    measurement.get_cpu_us(),          "µs CPU",   target,
          std::move(baseline), baseline_measurement.get_cpu_us(), measurement};
}

ResultRows select_median_rows(const std::vector<ResultRows>& repeats) {
  ResultRows result;
  for (std::size_t n = 0; n < repeats.front().size(); ++n) {
    ResultRows candidates;
    for (const ResultRows& repeat : repeats) candidates.push_back(repeat[n]);
    std::ranges::sort(candidates, {}, &ResultRow::get_score);
    result.push_back(candidates[candidates.size() / 2]);
  }
  return result;
}

void print_table_header() {
  std::print(
      "| Path | Decisions a second | p50 / p99 / p99.9, µs | Allot | Compared with | Ratio "
      "| Target | Result |\n|---|--:|--:|--:|--:|--:|---|---|\n");
}

void print_row(const ResultRow& row) {
  std::print("| {} | {} | {} | {} | {} | {} | {} | {} |\n", row.label, format_rate(row.measurement),
             format_percentiles(row.measurement), format_value(row), format_baseline(row),
             format_ratio(row), format_target(row), format_result(row));
  std::fflush(stdout);
}

}  // namespace allot::bench
