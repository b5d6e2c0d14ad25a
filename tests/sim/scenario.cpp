#include "tests/sim/scenario.h"

#include <format>

#include "common/budget/schema.h"
#include "common/process/text_file.h"

namespace allot::sim {
namespace {

using document::Field;

constexpr std::size_t kMaxFileBytes = 1 << 20;
constexpr std::size_t kMaxScenarios = 1000;
constexpr double kMaxSeconds = 40 * 86'400;
constexpr double kMaxChecks = 50e6;

double read_number(const Field& scenario, std::string_view key, double default_value, double min,
                   double max) {
  const auto field = scenario.find(key);
  return field ? field->read_double(min, max) : default_value;
}

Duration read_seconds(const Field& scenario, std::string_view key, double min = 0.001) {
  return clamp_to_duration(read_number(scenario, key, 0, min, kMaxSeconds) + 0.5e-6);
}

Tokens read_tokens(const Field& scenario, std::string_view key, Tokens default_value) {
  const auto field = scenario.find(key);
  return field ? Tokens(field->read_integer(0, kMaxTokens.count())) : default_value;
}

void require_together(const Field& scenario, std::string_view first_key,
                      std::string_view second_key) {
  if (scenario.find(first_key)) static_cast<void>(scenario.require(second_key));
  if (scenario.find(second_key)) static_cast<void>(scenario.require(first_key));
}

Budget read_budget(const Field& field) {
  Budget budget{.name = "budget",
                .limit = Tokens(field.require("rate").read_integer(1, kMaxTokens.count()))};
  if (const auto kind = field.find("kind"))
    budget.kind = static_cast<Kind>(kind->read_enum(document::kKindNames));
  if (const auto per = field.find("per")) {
    budget.period = document::read_period(*per);
    if (budget.period.monthly) per->fail("must be of a fixed length here, such as 30d");
  }
  for (const char* key : {"burst", "change_burst"}) {
    const auto burst = field.find(key);
    if (burst && budget.kind != Kind::kTokenBucket) burst->fail("is only for a token_bucket");
  }
  budget.burst = read_tokens(field, "burst", budget.limit);
  budget.per_key = field.find("keys").has_value();
  return budget;
}

void read_traffic(const Field& field, Scenario& result) {
  require_together(field, "on_s", "off_s");
  require_together(field, "spike", "spike_every_s");
  require_together(field, "huge_cost", "huge_part");
  result.load = read_number(field, "load", 1, 0, 1e9);
  result.final_load = read_number(field, "load_to", result.load, 0, 1e9);
  result.skew = read_number(field, "skew", 0, 0, 10);
  result.shift_interval = read_seconds(field, "shift_s");
  result.on_duration = read_seconds(field, "on_s");
  result.off_duration = read_seconds(field, "off_s");
  result.churn_interval = read_seconds(field, "churn_s", 1.5);
  result.mean_cost = read_number(field, "mean_cost", 0, 1, 1e12);
  result.outlier_fraction = read_number(field, "huge_part", 0, 0, 1);
  result.outlier_cost = std::max(Tokens(1), read_tokens(field, "huge_cost", {}));
  result.hold_duration = read_seconds(field, "hold_s");
  result.spike_size = read_number(field, "spike", 0, 0, 1000);
  result.spike_interval = read_seconds(field, "spike_every_s");
  if (const auto keys = field.find("keys")) result.key_count = keys->read_integer(1, 10'000'000);
  result.key_skew = read_number(field, "key_skew", 0, 0, 10);
  if (result.churn_interval > Duration() && result.agent_count < 3)
    field.require("churn_s").fail("needs three agents or more");
  if (result.budget.kind == Kind::kConcurrency)
    static_cast<void>(field.require("hold_s").read_double(0, 30));
  if (result.budget.kind != Kind::kConcurrency && result.hold_duration > Duration())
    field.require("hold_s").fail("is only for concurrency");
}

Scenario read_scenario(const Field& field) {
  field.validate_keys({"agents",    "kind",      "rate",     "per",         "burst",
                       "seconds",   "rtt_ms",    "load",     "load_to",     "skew",
                       "shift_s",   "on_s",      "off_s",    "churn_s",     "mean_cost",
                       "huge_cost", "huge_part", "hold_s",   "spike",       "spike_every_s",
                       "keys",      "key_skew",  "change_s", "change_rate", "change_burst"});
  if (!document::has_only_characters(field.get_key(), " _.:-/+"))
    field.fail("a name may hold only letters, digits, spaces and _.:-/+");
  Scenario result{
      .name = field.get_key(),
      .budget = read_budget(field),
      .agent_count = static_cast<std::size_t>(field.require("agents").read_integer(1, 10'000)),
      .round_trip = clamp_to_duration(read_number(field, "rtt_ms", 1, 0.01, 240) / 1000),
      .duration = clamp_to_duration(field.require("seconds").read_double(0.1, kMaxSeconds))};
  read_traffic(field, result);
  if (field.find("change_s") || field.find("change_rate") || field.find("change_burst")) {
    result.change_at =
        clamp_to_duration(field.require("change_s").read_double(0, to_seconds(result.duration)));
    result.changed_budget = result.budget;
    result.changed_budget->limit = read_tokens(field, "change_rate", result.budget.limit);
    result.changed_budget->burst = read_tokens(field, "change_burst", result.budget.burst);
  }
  const double spikes =
      result.spike_size > 0
          ? result.spike_size * result.budget.burst.to_double() / to_seconds(result.spike_interval)
          : 0;
  // An agent's pings cost as much to simulate as checks do.
  const double checks_per_second =
      std::max(result.load, result.final_load) * result.get_checks_per_second() + spikes +
      static_cast<double>(result.agent_count);
  if (const double checks = checks_per_second * to_seconds(result.duration); checks > kMaxChecks) {
    field.fail(
        std::format("would take {:.0f} checks, and the maximum is {:.0f}; lower seconds or load",
                    checks, kMaxChecks));
  }
  return result;
}

}  // namespace

double Scenario::get_checks_per_second() const {
  const double cost =
      std::lerp(std::max(1.0, mean_cost), outlier_cost.to_double(), outlier_fraction);
  const Duration turnover =
      budget.kind == Kind::kConcurrency ? hold_duration : budget.period.length;
  return budget.limit.to_double() / to_seconds(turnover) * static_cast<double>(key_count) / cost;
}

std::vector<Scenario> read_scenarios(const std::string& path) {
  const std::string text = read_text_file(path, kMaxFileBytes);
  try {
    const document::Node root = document::parse_json(text, document::CommentPolicy::kSkip);
    const Field file(root);
    std::vector<Scenario> scenarios;
    for (const Field& field : file.read_members(kMaxScenarios))
      scenarios.push_back(read_scenario(field));
    if (scenarios.empty()) file.fail("has no scenarios");
    return scenarios;
  } catch (const InvalidInput& error) {
    throw std::runtime_error(
        std::format("{}:{}: {}", path, std::max(1, error.get_line()), error.what()));
  }
}

}  // namespace allot::sim
