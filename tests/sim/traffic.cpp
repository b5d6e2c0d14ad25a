#include "tests/sim/traffic.h"

#include <algorithm>

namespace allot::sim {
namespace {

using namespace std::chrono_literals;

// Samples k with a probability proportional to 1 / (k + 1)^skew.
class ZipfDistribution {
 public:
  ZipfDistribution(std::size_t count, double skew) {
    double sum = 0;
    for (std::size_t k = 1; k <= count; ++k)
      sums_.push_back(sum += std::pow(static_cast<double>(k), -skew));
  }
  std::uint32_t sample_index(Random& random) const {
    if (sums_.size() == 1) return 0;
    return static_cast<std::uint32_t>(
        std::ranges::upper_bound(sums_, random.next_double() * sums_.back()) - sums_.begin());
  }

 private:
  std::vector<double> sums_;
};

Tokens sample_cost(const Scenario& scenario, Random& random) {
  if (scenario.outlier_fraction > 0 && random.next_bool(scenario.outlier_fraction))
    return scenario.outlier_cost;
  if (scenario.mean_cost == 0) return Tokens(1);
  return std::max(Tokens(1),
                  clamp_to_tokens(scenario.mean_cost * std::exp(random.next_normal() - 0.5) + 0.5));
}

double get_load_at(const Scenario& scenario, Duration at) {
  if (scenario.off_duration > 0s &&
      at % (scenario.on_duration + scenario.off_duration) >= scenario.on_duration)
    return 0;
  return std::lerp(scenario.load, scenario.final_load,
                   to_seconds(at) / to_seconds(scenario.duration));
}

bool is_agent_stopped(const Scenario& scenario, std::size_t agent, Duration at) {
  if (scenario.churn_interval == 0s) return false;
  const Duration startup_time = 10 * scenario.round_trip + 10ms;
  return agent == get_stopped_agent(scenario, at / scenario.churn_interval) ||
         (at > startup_time &&
          agent == get_stopped_agent(scenario, (at - startup_time) / scenario.churn_interval));
}

}  // namespace

std::size_t get_stopped_agent(const Scenario& scenario, std::int64_t period) {
  return static_cast<std::size_t>(period) % scenario.agent_count;
}

std::vector<Arrival> generate_arrivals(const Scenario& scenario, Random& random) {
  const ZipfDistribution ranks(scenario.agent_count, scenario.skew);
  const ZipfDistribution keys(scenario.key_count, scenario.key_skew);
  std::vector<Arrival> arrivals;
  const auto add_arrival = [&](Duration at, std::size_t agent, std::uint32_t key) {
    while (is_agent_stopped(scenario, agent % scenario.agent_count, at)) ++agent;
    const Duration hold_duration =
        scenario.hold_duration > 0s
            ? clamp_to_duration(to_seconds(scenario.hold_duration) * random.next_exponential())
            : 0s;
    arrivals.push_back({at, static_cast<std::uint32_t>(agent % scenario.agent_count), key,
                        sample_cost(scenario, random), hold_duration});
  };
  // Poisson thinning: arrivals are sampled at the peak load, then filtered to the current load.
  const double peak = std::max(scenario.load, scenario.final_load);
  const double gap = 1 / (peak * scenario.get_checks_per_second());
  double second = 0;
  while (true) {
    second += gap * random.next_exponential();
    if (second >= to_seconds(scenario.duration)) break;
    const Duration at = clamp_to_duration(second);
    if (const double load = get_load_at(scenario, at);
        load < peak && !random.next_bool(load / peak))
      continue;
    const std::size_t agent = ranks.sample_index(random) +
                              (scenario.shift_interval > 0s ? at / scenario.shift_interval : 0);
    add_arrival(at, agent, keys.sample_index(random));
  }
  if (scenario.spike_size == 0) return arrivals;
  const Tokens size = clamp_to_tokens(
      scenario.spike_size * resolve_limit(scenario.budget, {}, "", "").capacity.to_double());
  for (Duration at = scenario.spike_interval; at < scenario.duration;
       at += scenario.spike_interval) {
    const std::size_t agent = random.next_bits() % scenario.agent_count;
    for (std::int64_t n = 0; n < size.count(); ++n)
      add_arrival(at + random.next_in_range(0ms, 50ms), agent, 0);
  }
  std::ranges::stable_sort(arrivals, {}, &Arrival::time_offset);
  return arrivals;
}

}  // namespace allot::sim
