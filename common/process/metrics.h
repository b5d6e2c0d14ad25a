#pragma once

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/latency_histogram.h"

namespace allot {

enum class MetricType : std::uint8_t { kCounter, kGauge, kHistogram };

struct MetricSample {
  std::vector<std::pair<std::string, std::string>> labels;  // values must be valid UTF-8
  double value = 0;
};

// A snapshot. Callers own their counters, and copy them here on each scrape.
struct MetricFamily {
  std::string name;
  std::string help;
  MetricType type = MetricType::kGauge;
  std::vector<MetricSample> samples;
  LatencyHistogram latencies;  // A histogram uses this instead of `samples`.
};

inline MetricFamily make_histogram(std::string name, std::string help,
                                   const LatencyHistogram& latencies) {
  return {std::move(name), std::move(help), MetricType::kHistogram, {}, latencies};
}

inline constexpr std::string_view kMetricsContentType = "text/plain; version=0.0.4; charset=utf-8";

// Returns Prometheus's text format. Thread-safe. Takes about 1 µs per sample, so call it on a
// worker.
std::string render_metrics(std::span<const MetricFamily> families);

}  // namespace allot
