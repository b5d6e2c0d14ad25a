#pragma once

#include <string>
#include <vector>

#include "common/budget/budget.h"

namespace allot::sim {

// One budget and its traffic. docs/accuracy.md explains the fields.
struct Scenario {
  std::string name;
  Budget budget;
  std::size_t agent_count = 1;
  Duration round_trip{};
  Duration duration{};

  double load = 1;
  double final_load = 1;
  double skew = 0;
  Duration shift_interval{};
  Duration on_duration{};
  Duration off_duration{};
  Duration churn_interval{};

  double mean_cost = 0;  // 0: every check costs 1.
  double outlier_fraction = 0;
  Tokens outlier_cost;
  Duration hold_duration{};

  double spike_size = 0;
  Duration spike_interval{};

  std::size_t key_count = 1;
  double key_skew = 0;

  Duration change_at{};
  std::optional<Budget> changed_budget;

  // At a load of 1, over all keys.
  [[nodiscard]] double get_checks_per_second() const;
};

// Throws std::runtime_error, naming the file, the line and the field.
std::vector<Scenario> read_scenarios(const std::string& path);

}  // namespace allot::sim
