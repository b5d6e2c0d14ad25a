#pragma once

#include <optional>
#include <string>
#include <vector>

namespace allot::bench {

// In microseconds.
struct LatencySummary {
  double p50 = 0;
  double p99 = 0;
  double p999 = 0;
  double max = 0;
};

// One run of a load against a server.
struct Measurement {
  double decision_count = 0;
  double seconds = 0;
  std::optional<LatencySummary> latency;
  double cpu_seconds = 0;              // All of the server's processes.
  double coordinator_cpu_seconds = 0;  // The coordinator's part of `cpu_seconds`.

  [[nodiscard]] double get_cpu_us() const { return cpu_seconds * 1e6 / decision_count; }
};

struct PerformanceTarget {
  enum class Kind : std::uint8_t {
    kNone,
    kMinSpeedup,  // The baseline value is more than `bound` times Allot's.
    kMaxRatio,    // Allot's value is at most `bound` times the baseline.
    kMaxValue,    // Allot's value is at most `bound`.
  };
  Kind kind = Kind::kNone;
  double bound = 0;
};
constexpr PerformanceTarget make_speedup_target(double bound) {
  return {PerformanceTarget::Kind::kMinSpeedup, bound};
}
constexpr PerformanceTarget make_ratio_target(double bound) {
  return {PerformanceTarget::Kind::kMaxRatio, bound};
}
constexpr PerformanceTarget make_value_target(double bound) {
  return {PerformanceTarget::Kind::kMaxValue, bound};
}

// A row of the result table. Lower values are better.
struct ResultRow {
  std::string label;
  double value = 0;
  std::string unit;
  PerformanceTarget target;
  std::string baseline;  // Empty if there is nothing to compare with.
  double baseline_value = 0;
  std::optional<Measurement> measurement;

  // Returns `value`, divided by `baseline_value` if there is a baseline.
  [[nodiscard]] double get_score() const {
    return baseline.empty() ? value : value / baseline_value;
  }
};
using ResultRows = std::vector<ResultRow>;

// Compares CPU per decision.
ResultRow make_cpu_row(std::string label, const Measurement& measurement, std::string baseline,
                       const Measurement& baseline_measurement, PerformanceTarget target = {});

// Returns, for each row, the repeat with the median score.
ResultRows select_median_rows(const std::vector<ResultRows>& repeats);

// These print a Markdown table.
void print_table_header();
void print_row(const ResultRow& row);

}  // namespace allot::bench
