#include "tests/sim/chaos/budget_under_test.h"

#include <format>
#include <ranges>
#include <set>

#include "common/budget/serialization.h"

namespace allot::sim {
namespace {

using namespace std::chrono_literals;

// A lease granted under the old limit may last this long after a change.
constexpr Duration kLimitChangeGrace = kLeaseTtl + 10ms;
// By then a catalog update has been applied or lost with its coordinator, under any fault.
constexpr Duration kMaxUpdateDelay = 12s;
// In a cluster, an update may also wait for a failover.
constexpr Duration kMaxFailoverDelay = 6s;

Budget make_random_budget(std::string name, Simulation& simulation) {
  Random& random = simulation.random;
  Budget budget{.name = std::move(name)};
  if (random.next_bool(0.5)) budget.kind = static_cast<Kind>(random.next_in_range(1, 4));
  constexpr std::array<Duration, 5> kPeriods{1s, 1s, 3s, 10s, 1h};
  budget.period.length =
      budget.kind == Kind::kConcurrency ? 1s : kPeriods[random.next_bits() % kPeriods.size()];
  budget.period.text = std::format("{}s", budget.period.length / 1s);
  const std::int64_t scale = std::min<std::int64_t>(budget.period.length / 1s, 12);
  budget.limit = Tokens(random.next_bool(0.25) ? random.next_in_range(1, 8)
                                               : scale * random.next_in_range(8, 50));
  if (budget.kind == Kind::kTokenBucket) {
    // The bound is tight only from a full bucket, so small bursts expose a bug soonest.
    budget.burst =
        clamp_to_tokens(1 + 3 * budget.limit.to_double() * std::pow(random.next_double(), 2));
    if (random.next_bool(0.1)) budget.limit = {};
  }
  budget.per_key = random.next_bool(0.4);
  if (budget.per_key)
    budget.tiers[std::string(BudgetUnderTest::kTier)] = {
        budget.limit * 2,
        {},
        budget.kind == Kind::kTokenBucket ? std::optional(budget.burst * 2) : std::nullopt};
  budget.on_outage = random.next_bool(0.1)   ? OutagePolicy::kAllow
                     : random.next_bool(0.5) ? OutagePolicy::kFallback
                                             : OutagePolicy::kDeny;
  // Local windows are aligned to the agent's clock, which the checker does not know.
  const bool is_window = budget.kind == Kind::kFixedWindow || budget.kind == Kind::kSlidingWindow;
  if (random.next_bool(0.2))
    budget.enforcement =
        is_window || random.next_bool(0.6) ? Enforcement::kExact : Enforcement::kLocal;
  return budget;
}

Tokens scale_randomly(Tokens tokens, Random& random) {
  return clamp_to_tokens(tokens.to_double() * std::pow(4, 2 * random.next_double() - 1) +
                         random.next_double());
}

}  // namespace

BudgetUnderTest::BudgetUnderTest(std::string name, Simulation& simulation)
    : simulation_(simulation),
      budget_(make_random_budget(std::move(name), simulation)),
      budget_revisions_{budget_} {
  for (std::size_t key = 0; key < kKeyCount; ++key)
    histories_[key] = to_limit_history(get_effective_budget(key), simulation);
  simulation.put_budget(budget_);
}

std::string_view BudgetUnderTest::get_key(std::size_t index) const {
  constexpr std::array<std::string_view, kKeyCount> kNames{"free", "paying", "either"};
  return budget_.per_key ? kNames[index] : "";
}

std::string BudgetUnderTest::describe_budget() const { return to_json(budget_); }

// Returns the highest limit and burst that may apply to `key`. An update with an unknown outcome
// counts as both applied and not applied.
Budget BudgetUnderTest::get_effective_budget(std::size_t key) const {
  Budget highest = budget_;
  highest.limit = highest.burst = {};
  const auto include = [&](const LimitSpec& limit_spec) {
    highest.limit = std::max(highest.limit, limit_spec.limit);
    highest.burst = std::max(highest.burst, limit_spec.burst.value_or(limit_spec.limit));
  };
  for (const Budget& budget : budget_revisions_) {
    if (key != 1) include({budget.limit, {}, budget.burst});
    if (key != 0 && budget.per_key) include(budget.tiers.begin()->second);
  }
  for (const auto& override_spec : possible_overrides_) {
    if (key == 0 && override_spec) include(*override_spec);
  }
  return highest;
}

// Uses the same coordinator while it has pending operations, so that they apply in order.
void BudgetUnderTest::submit_operation(coordinator::CatalogOperation operation,
                                       std::function<void(bool)> done) {
  if (coordinator_ == nullptr || !coordinator_->has_pending_operations())
    coordinator_ = &simulation_.pick_coordinator();
  coordinator_->submit_operations({std::move(operation)}, std::move(done));
}

void BudgetUnderTest::propose_limit_change(coordinator::CatalogOperation operation) {
  const std::size_t index = histories_[0].intervals.size();
  for (std::size_t key = 0; key < kKeyCount; ++key) {
    check::LimitHistory& history = histories_[key];
    add_limit_interval(history, get_effective_budget(key), simulation_.get_time());
    // Lowering a burst clamps the spent tokens, which a later raise makes available again.
    if (budget_.kind == Kind::kTokenBucket)
      history.intervals.back().added_tokens = history.intervals.back().burst;
    total_added_tokens_ += history.intervals.back().added_tokens;
  }
  const bool is_budget_update = std::holds_alternative<coordinator::PutBudget>(operation);
  const std::size_t count =
      is_budget_update ? budget_revisions_.size() : possible_overrides_.size();
  submit_operation(std::move(operation), [this, index, is_budget_update, count](bool stored) {
    if (!stored || index + 1 != histories_[0].intervals.size()) return;
    if (is_budget_update)
      budget_revisions_.erase(budget_revisions_.begin(),
                              budget_revisions_.begin() + static_cast<std::ptrdiff_t>(count) - 1);
    if (!is_budget_update)
      possible_overrides_.erase(
          possible_overrides_.begin(),
          possible_overrides_.begin() + static_cast<std::ptrdiff_t>(count) - 1);
    for (std::size_t key = 0; key < kKeyCount; ++key) {
      add_limit_interval(histories_[key], get_effective_budget(key), simulation_.get_time());
      histories_[key].intervals.back().added_tokens = 0;
      end_limit_intervals(histories_[key], index + 1, simulation_.get_time() + kLimitChangeGrace);
    }
  });
}

std::string BudgetUnderTest::change_limit() {
  if (budget_.enforcement == Enforcement::kLocal) return {};
  // Half of the updates are no-ops, which must add no tokens.
  if (budget_revisions_.size() == 1 && simulation_.random.next_bool(0.5)) {
    submit_operation(coordinator::PutBudget{budget_});
    return "unchanged save";
  }
  budget_.limit = scale_randomly(budget_.limit, simulation_.random);
  if (budget_.kind == Kind::kTokenBucket)
    budget_.burst = scale_randomly(budget_.burst, simulation_.random);
  budget_revisions_.push_back(budget_);
  propose_limit_change(coordinator::PutBudget{budget_});
  return "limit change";
}

std::string BudgetUnderTest::change_override() {
  if (budget_.enforcement == Enforcement::kLocal || !budget_.per_key) return {};
  std::optional<LimitSpec> limit_spec;
  if (simulation_.random.next_bool(0.7))
    limit_spec = {scale_randomly(budget_.limit, simulation_.random)};
  possible_overrides_.push_back(limit_spec);
  propose_limit_change(OverrideDelta{budget_.name, std::string(get_key(0)), limit_spec});
  return "override";
}

std::string BudgetUnderTest::reset_usage() {
  const bool all_keys = !budget_.per_key || simulation_.random.next_bool(0.5);
  const check::Micros now = simulation_.get_time().time_since_epoch();
  for (check::LimitHistory& history : histories_) {
    double highest = 0;
    for (const check::LimitInterval& interval : history.intervals)
      highest = std::max(highest, interval.burst);
    // The reset applies at an unknown time in this interval, so any window that starts in it may
    // include the added tokens.
    resets_[&history - histories_.data()].push_back(
        {now, now + kMaxUpdateDelay + (simulation_.store ? kMaxFailoverDelay : 0s), 0, 2 * highest,
         highest});
    total_added_tokens_ += highest;
  }
  submit_operation(coordinator::ResetBuckets{
      budget_.name, all_keys ? std::nullopt : std::optional(std::string(get_key(0)))});
  return "reset";
}

check::LimitHistory BudgetUnderTest::build_history_with_resets(std::size_t key) const {
  check::LimitHistory history = histories_[key];
  history.intervals.insert(history.intervals.end(), resets_[key].begin(), resets_[key].end());
  return history;
}

Epoch BudgetUnderTest::get_shard_epoch(std::size_t key) const {
  if (!simulation_.store) return 0;
  const std::uint32_t shard = compute_shard(compute_shard_seed(budget_.name), get_key(key));
  return find_shard(simulation_.store->get_cluster_state(), shard).owned_shard.epoch;
}

bool BudgetUnderTest::is_guaranteed(const AdmissionRecord& record, std::size_t key) const {
  return record.key_index == key && (!record.degraded || budget_.on_outage == OutagePolicy::kDeny);
}

// In a cluster, a new owner or a reset may realign a sliding window's periods. Between two such
// events, the exact rule must hold for some phase. Across them, its two consequences must hold: an
// interval T admits at most limit * (1 + T / period) plus rounding, and one period at most twice
// the limit.
double BudgetUnderTest::compute_cluster_window_excess(std::size_t key) const {
  std::vector<check::Admission> admissions;
  std::set<Epoch> epochs;
  std::map<std::pair<Epoch, std::ptrdiff_t>, std::vector<check::Admission>> segments;
  for (const AdmissionRecord& record : records) {
    if (!is_guaranteed(record, key)) continue;
    const check::Admission& admission = admissions.emplace_back(record.admission);
    epochs.insert(record.shard_epoch);
    const auto started_count = std::ranges::count_if(
        resets_[key], [&](const auto& reset) { return reset.from <= admission.decided_at; });
    const auto ended_count = std::ranges::count_if(
        resets_[key], [&](const auto& reset) { return reset.until < admission.arrived_at; });
    if (started_count == ended_count)
      segments[{record.shard_epoch, ended_count}].push_back(admission);
  }
  check::LimitHistory as_bucket = build_history_with_resets(key);
  check::LimitHistory as_log = as_bucket;
  as_bucket.kind = check::LimitKind::kTokenBucket;
  for (check::LimitInterval& interval : as_bucket.intervals) {
    // Rounding the weighted count down admits up to one token early in each alignment.
    interval.burst += static_cast<double>(epochs.size());
    interval.added_tokens = interval.burst;
  }
  as_log.kind = check::LimitKind::kSlidingLog;
  for (check::LimitInterval& interval : as_log.intervals) interval.limit *= 2;
  double max_excess = std::max(check::compute_excess(as_bucket, admissions),
                               check::compute_excess(as_log, admissions));
  for (auto& segment : segments | std::views::values)
    max_excess =
        std::max(max_excess, check::compute_unaligned_excess(histories_[key], std::move(segment)));
  return max_excess;
}

double BudgetUnderTest::compute_local_excess(std::size_t key) const {
  std::map<std::uint64_t, std::vector<check::Admission>> by_process;
  for (const AdmissionRecord& record : records) {
    if (record.key_index == key) by_process[record.process_id].push_back(record.admission);
  }
  check::LimitHistory history = build_history_with_resets(key);
  // One margin for drift, and one for times that are rounded to microseconds.
  history.period = subtract_drift_margin(subtract_drift_margin(history.period));
  double max_excess = 0;
  for (auto& [process, admissions] : by_process)
    max_excess = std::max(max_excess, check::compute_excess(history, admissions));
  return max_excess;
}

// The bound is 3 times the rate, plus an extra burst of 2 * burst + agent count. Each agent restart
// may add one token.
double BudgetUnderTest::compute_fallback_excess(std::size_t key,
                                                std::uint64_t restart_count) const {
  check::LimitInterval highest;
  for (const check::LimitInterval& interval : histories_[key].intervals) {
    highest.limit = std::max(highest.limit, 3 * interval.limit);
    highest.burst = std::max(highest.burst, interval.burst);
  }
  highest.burst += 2 * highest.burst +
                   static_cast<double>(simulation_.agents.size() + restart_count) +
                   total_added_tokens_;
  std::vector<check::Admission> admissions;
  for (const AdmissionRecord& record : records) {
    if (record.key_index == key) admissions.push_back(record.admission);
  }
  return check::compute_excess({.period = histories_[key].period, .intervals = {highest}},
                               std::move(admissions));
}

void BudgetUnderTest::verify_guarantees(std::uint64_t restart_count,
                                        std::vector<std::string>& violations) const {
  for (std::size_t index = 0; index < get_key_count(); ++index) {
    const auto report_excess = [&](std::string_view bound_name, double excess) {
      if (excess > 0)
        violations.push_back(std::format("{} key \"{}\" is {:g} tokens over {}", budget_.name,
                                         get_key(index), excess, bound_name));
    };
    if (budget_.enforcement == Enforcement::kLocal) {
      report_excess("its limit at one agent", compute_local_excess(index));
      continue;
    }
    if (simulation_.store && budget_.kind == Kind::kSlidingWindow) {
      report_excess("its limit", compute_cluster_window_excess(index));
      continue;
    }
    std::vector<check::Admission> admissions;
    for (const AdmissionRecord& record : records) {
      if (is_guaranteed(record, index)) admissions.push_back(record.admission);
    }
    report_excess("its limit",
                  check::compute_excess(build_history_with_resets(index), std::move(admissions)));
    if (budget_.kind == Kind::kTokenBucket && budget_.on_outage == OutagePolicy::kFallback) {
      report_excess("the bound for outages", compute_fallback_excess(index, restart_count));
    }
  }
}

}  // namespace allot::sim
