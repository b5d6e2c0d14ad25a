#include "agent/core/bucket/demand_estimator.h"

#include <algorithm>
#include <cmath>

#include "common/meter/limit.h"

namespace allot::agent {
namespace {

using namespace std::chrono_literals;

// A bucket becomes hot with this many checks, at one a second or faster.
constexpr double kHotCheckCount = 4;
// Poisson arrivals have a gap of nine times the mean about once in 8,000.
constexpr double kIdleGapCount = 9;
constexpr Duration kMinIdleTimeout = 60ms;
constexpr Duration kMaxIdleTimeout = 2500ms;
// The history decays to this many seconds, or as many more as hold kHistoryCheckCount checks.
constexpr double kMinHistorySeconds = 0.5;
constexpr double kHistoryCheckCount = 50;
constexpr double kMaxHistorySeconds = 3;
constexpr double kOutlierCostFactor = 64;  // Times the typical cost.
// Checks that arrive together count as taking this long.
constexpr double kMinSampleSeconds = 0.001;

Duration compute_idle_timeout(double gap_seconds) {
  return std::clamp(clamp_to_duration(kIdleGapCount * gap_seconds), kMinIdleTimeout,
                    kMaxIdleTimeout);
}

}  // namespace

bool DemandEstimator::update_estimate(Time now, bool force) {
  if (!hot_) return update_cold_estimate(now);
  if (now - last_check_at_ >= idle_timeout_) {
    mark_cold();
    return true;
  }
  if (!force && current_window_.checks < change_threshold_ && now < get_next_update_time())
    return false;
  current_window_.seconds = to_seconds(now - updated_at_);
  const Sample interval_sample = report_window_ + current_window_;
  const bool window_changed = is_rate_change(current_window_, history_window_ + report_window_);
  const bool changed = window_changed || is_rate_change(interval_sample, history_window_);
  report_window_ = interval_sample;
  if (changed) reset_history(window_changed ? current_window_ : interval_sample);
  start_window(now);
  return changed;
}

// While cold, `report_window_` holds the checks so far, and `updated_at_` is the time of the first.
bool DemandEstimator::update_cold_estimate(Time now) {
  if (current_window_.checks == 0) return false;
  if (report_window_.checks == 0 || to_seconds(now - updated_at_) > kHotCheckCount) {
    report_window_ = {};
    updated_at_ = now;
  }
  report_window_ = report_window_ + std::exchange(current_window_, {});
  if (report_window_.checks < kHotCheckCount) return false;
  report_window_.seconds = to_seconds(now - updated_at_);
  reset_history(report_window_);
  hot_ = true;
  start_window(now);
  return true;
}

// Four standard deviations of a Poisson count, allowing for the sample size of `history`.
bool DemandEstimator::is_rate_change(const Sample& sample, const Sample& history) {
  const double expected = history.checks * sample.seconds / history.seconds;
  const double spread = std::sqrt(1 + sample.seconds / history.seconds);
  return 2 * std::abs(std::sqrt(sample.checks + 0.375) - std::sqrt(expected + 0.375)) > 4 * spread;
}

void DemandEstimator::reset_history(Sample sample) {
  if (sample.checks == 0) sample = {1, get_typical_cost(), sample.seconds};
  sample.seconds = std::max(sample.seconds, kMinSampleSeconds);
  history_window_ = sample;
  report_window_ = {};
}

void DemandEstimator::start_window(Time now) {
  // An idle window lowers the estimate, which must not extend the idle timeout.
  if (current_window_.checks > 0 || idle_timeout_ == 0s) {
    // A mean gap computed from few checks may be far below the true one.
    idle_timeout_ = compute_idle_timeout(
        get_mean_gap_seconds() * (1 + kHotCheckCount / (history_window_ + report_window_).checks));
  }
  current_window_ = {};
  updated_at_ = now;
  max_cost_ = kOutlierCostFactor * get_typical_cost();
  change_threshold_ = 1.5 * to_seconds(idle_timeout_) / get_mean_gap_seconds() + 4;
}

Time DemandEstimator::get_next_update_time() const {
  return std::min(updated_at_, last_check_at_) + idle_timeout_;
}

void DemandEstimator::end_report_window() {
  if (!hot_) return;
  const double history_seconds = std::clamp(kHistoryCheckCount * get_mean_gap_seconds(),
                                            kMinHistorySeconds, kMaxHistorySeconds);
  const double kept = std::min(1.0, history_seconds / history_window_.seconds);
  history_window_ = Sample{history_window_.checks * kept, history_window_.tokens * kept,
                           history_window_.seconds * kept} +
                    std::exchange(report_window_, {});
}

void DemandEstimator::mark_cold() {
  const Time last = last_check_at_;
  *this = DemandEstimator{};
  last_check_at_ = last;
}

double DemandEstimator::get_mean_gap_seconds() const {
  const Sample all = history_window_ + report_window_;
  return all.seconds / all.checks;
}

double DemandEstimator::get_token_rate() const {
  return hot_ ? get_typical_cost() / get_mean_gap_seconds() : 0;
}

double DemandEstimator::get_typical_cost() const {
  const Sample all = history_window_ + report_window_;
  return all.checks > 0 ? std::max(1.0, all.tokens / all.checks) : 1;
}

}  // namespace allot::agent
