#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>
#include <ranges>

#include "tests/sim/check/limit_history.h"

namespace allot::check {
namespace {

using Admissions = std::vector<Admission>;

// A segment tree: the maximum of an array, under additions to its prefixes.
class PrefixTree {
 public:
  explicit PrefixTree(std::size_t size) : width_(std::bit_ceil(size + 1)), nodes_(2 * width_) {}

  // An element is -infinity until it is set.
  void set(std::size_t index, double value) {
    nodes_[width_ + index].max = value + nodes_[width_ + index].sum;
    update_ancestors(index);
  }
  void add_to_prefix(std::size_t index, double amount) {
    nodes_[width_ + index].sum += amount;
    nodes_[width_ + index].max += amount;
    update_ancestors(index);
  }
  [[nodiscard]] double get_max() const { return nodes_[1].max; }

 private:
  struct Node {
    double sum = 0;
    double max = -std::numeric_limits<double>::infinity();
  };
  void update_ancestors(std::size_t index) {
    for (std::size_t n = (width_ + index) / 2; n > 0; n /= 2) {
      const Node& left = nodes_[2 * n];
      const Node& right = nodes_[2 * n + 1];
      nodes_[n] = {left.sum + right.sum, std::max(left.max + right.sum, right.max)};
    }
  }

  std::size_t width_;
  std::vector<Node> nodes_;
};

// The tokens that `history` has added since `origin`, as a function of time.
class CumulativeRefill {
 public:
  CumulativeRefill(const LimitHistory& history, Micros origin)
      : period_(static_cast<double>(history.period.count())) {
    steps_[origin];
    for (const LimitInterval& interval : history.intervals) {
      if (interval.from > origin) steps_[interval.from].total += interval.added_tokens;
      if (interval.until > origin && interval.until != Micros::max()) steps_[interval.until];
    }
    for (auto step = steps_.begin(); step != steps_.end(); ++step) {
      step->second.limit = history.get_max_limit(step->first, step->first);
      if (step != steps_.begin())
        step->second.total += extrapolate_total(*std::prev(step), step->first);
    }
  }
  [[nodiscard]] double get_total_at(Micros time) const {
    return extrapolate_total(*std::prev(steps_.upper_bound(time)), time);
  }

 private:
  struct Step {
    double total = 0;
    double limit = 0;
  };
  [[nodiscard]] double extrapolate_total(const std::pair<const Micros, Step>& step,
                                         Micros time) const {
    return step.second.total +
           step.second.limit * static_cast<double>((time - step.first).count()) / period_;
  }
  double period_;
  std::map<Micros, Step> steps_;
};

// Tests every interval from an arrival to a decision, counting the checks that lie inside it.
double compute_bucket_excess(const LimitHistory& history, const Admissions& by_arrival) {
  std::vector<std::size_t> by_decision(by_arrival.size());
  for (std::size_t n = 0; n < by_decision.size(); ++n) by_decision[n] = n;
  std::ranges::stable_sort(by_decision, {},
                           [&](std::size_t n) { return by_arrival[n].decided_at; });
  const CumulativeRefill refill(history, by_arrival.front().arrived_at);
  PrefixTree starts(by_arrival.size());
  double max_excess = 0;
  for (const std::size_t n : by_decision) {
    const Admission& admission = by_arrival[n];
    starts.set(
        n, refill.get_total_at(admission.arrived_at) - history.get_max_burst(admission.arrived_at));
    starts.add_to_prefix(n, admission.cost);
    max_excess = std::max(max_excess, starts.get_max() - refill.get_total_at(admission.decided_at));
  }
  return max_excess;
}

double sum_added_tokens(const LimitHistory& history, Micros from, Micros until) {
  double added_tokens = 0;
  for (const LimitInterval& interval : history.intervals)
    added_tokens += interval.from <= until && from <= interval.until ? interval.added_tokens : 0;
  return added_tokens;
}

double compute_max_allowed(const LimitHistory& history, Micros from, Micros until) {
  return history.get_max_limit(from, until) + sum_added_tokens(history, from, until);
}

// A sliding window also counts the previous window, weighted by its overlap with the last period
// and rounded down.
double compute_window_excess(const LimitHistory& history, Admissions admissions) {
  std::ranges::stable_sort(admissions, {}, &Admission::decided_at);
  std::map<std::int64_t, double> counts;
  double max_excess = 0;
  for (const Admission& admission : admissions) {
    const std::int64_t window = history.get_window_index(admission.decided_at);
    if (window != history.get_window_index(admission.arrived_at)) continue;
    double count = counts[window] += admission.cost;
    Micros begin = history.period * window - history.phase;
    if (history.kind == LimitKind::kSlidingWindow) {
      const auto elapsed = static_cast<double>((admission.decided_at - begin).count());
      const auto period = static_cast<double>(history.period.count());
      count += std::floor(counts[window - 1] * (period - elapsed) / period);
      begin -= history.period;
    }
    max_excess =
        std::max(max_excess, count - compute_max_allowed(history, begin, admission.decided_at));
  }
  return max_excess;
}

double compute_log_excess(const LimitHistory& history, Admissions admissions) {
  std::ranges::stable_sort(admissions, {}, &Admission::decided_at);
  std::multimap<Micros, double> inside;
  double count = 0;
  double max_excess = 0;
  for (const Admission& admission : admissions) {
    const Micros begin = admission.decided_at - history.period;
    count += inside.emplace(admission.arrived_at, admission.cost)->second;
    for (; !inside.empty() && inside.begin()->first <= begin; inside.erase(inside.begin())) {
      count -= inside.begin()->second;
    }
    max_excess =
        std::max(max_excess, count - compute_max_allowed(history, begin, admission.decided_at));
  }
  return max_excess;
}

double compute_concurrency_excess(const LimitHistory& history, Admissions admissions) {
  std::ranges::stable_sort(admissions, {}, &Admission::decided_at);
  std::multimap<Micros, double> held;
  double count = 0;
  double max_excess = 0;
  for (const Admission& admission : admissions) {
    count += held.emplace(admission.released_at, admission.cost)->second;
    for (; !held.empty() && held.begin()->first <= admission.decided_at; held.erase(held.begin())) {
      count -= held.begin()->second;
    }
    max_excess = std::max(
        max_excess, count - history.get_max_limit(admission.arrived_at, admission.decided_at));
  }
  return max_excess;
}

double compute_kind_excess(const LimitHistory& history, Admissions admissions) {
  switch (history.kind) {
    case LimitKind::kTokenBucket:
      std::ranges::stable_sort(admissions, {}, &Admission::arrived_at);
      return compute_bucket_excess(history, admissions);
    case LimitKind::kFixedWindow:
    case LimitKind::kSlidingWindow:
      return compute_window_excess(history, std::move(admissions));
    case LimitKind::kSlidingLog:
      return compute_log_excess(history, std::move(admissions));
    case LimitKind::kConcurrency:
      break;
  }
  return compute_concurrency_excess(history, std::move(admissions));
}

}  // namespace

double compute_excess(const LimitHistory& history, std::vector<Admission> admissions) {
  constexpr double kRoundingError = 1e-6;
  const double max_excess =
      admissions.empty() ? 0 : compute_kind_excess(history, std::move(admissions));
  return max_excess < kRoundingError ? 0 : max_excess;
}

double compute_unaligned_excess(LimitHistory history, std::vector<Admission> admissions) {
  constexpr int kPhaseCount = 200;
  const Micros phase_step = history.period / kPhaseCount;
  std::erase_if(admissions, [](const Admission& admission) { return admission.cost == 0; });
  std::ranges::stable_sort(admissions, {}, &Admission::decided_at);
  // Widening each admission by one step covers the phases between the tested ones.
  for (Admission& admission : admissions) {
    admission.arrived_at -= phase_step;
    admission.decided_at += phase_step;
  }
  const auto has_same_phase = [&](const Admission& earlier, const Admission& later) {
    return later.decided_at - earlier.arrived_at < history.period;
  };
  double max_excess = 0;
  for (const auto segment : admissions | std::views::chunk_by(has_same_phase)) {
    double min_excess = std::numeric_limits<double>::infinity();
    for (int index = 0; index < kPhaseCount && min_excess > 0; ++index) {
      history.phase = index * phase_step;
      min_excess = std::min(min_excess, compute_excess(history, {segment.begin(), segment.end()}));
    }
    max_excess = std::max(max_excess, min_excess);
  }
  return max_excess;
}

}  // namespace allot::check
