#include "common/process/metrics.h"

#include <prometheus/text_serializer.h>

#include <limits>
#include <ranges>

namespace allot {
namespace {

prometheus::ClientMetric convert_latencies(const LatencyHistogram& latencies) {
  prometheus::ClientMetric metric;
  metric.histogram.sample_sum = to_seconds(latencies.total);
  for (std::size_t n = 0; n < latencies.counts.size(); ++n) {
    const bool last = n == LatencyHistogram::kUpperBounds.size();
    metric.histogram.sample_count += latencies.counts[n];
    metric.histogram.bucket.push_back(
        {metric.histogram.sample_count,
         last ? std::numeric_limits<double>::infinity() : LatencyHistogram::kUpperBounds[n]});
  }
  return metric;
}

prometheus::MetricFamily convert_family(const MetricFamily& family) {
  if (family.type == MetricType::kHistogram) {
    return {family.name,
            family.help,
            prometheus::MetricType::Histogram,
            {convert_latencies(family.latencies)}};
  }
  const auto type = family.type == MetricType::kCounter ? prometheus::MetricType::Counter
                                                        : prometheus::MetricType::Gauge;
  prometheus::MetricFamily converted{family.name, family.help, type};
  for (const MetricSample& sample : family.samples) {
    prometheus::ClientMetric& metric = converted.metric.emplace_back();
    for (const auto& [name, value] : sample.labels) metric.label.push_back({name, value});
    metric.counter.value = metric.gauge.value = sample.value;  // The family's type selects one.
  }
  return converted;
}

}  // namespace

std::string render_metrics(std::span<const MetricFamily> families) {
  return prometheus::TextSerializer().Serialize(families | std::views::transform(convert_family) |
                                                std::ranges::to<std::vector>());
}

}  // namespace allot
