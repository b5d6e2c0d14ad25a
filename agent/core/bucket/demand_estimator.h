#pragma once

#include "common/base/units.h"

namespace allot::agent {

// Estimates the rate of checks on one bucket. It smooths changes that are within random variation,
// and applies larger ones at once. Not thread-safe.
class DemandEstimator {
 public:
  void record_check(Tokens cost, Time now) {
    current_window_.checks += 1;
    current_window_.tokens += std::min(cost.to_double(), max_cost_);
    last_check_at_ = now;
  }
  // False if the bucket is cold, or if one more check makes update_estimate() due.
  [[nodiscard]] bool allows_fast_path() const {
    return hot_ && current_window_.checks + 1 < change_threshold_;
  }

  // Returns whether the estimate changed significantly, which includes becoming hot or cold.
  // Without `force`, it updates a hot bucket's estimate only if that is due.
  bool update_estimate(Time now, bool force);
  // When update_estimate() is due if no check triggers it. Only for a hot bucket.
  [[nodiscard]] Time get_next_update_time() const;
  // Merges the report window into the history.
  void end_report_window();
  void mark_cold();

  // Whether the traffic is steady enough for a lease.
  [[nodiscard]] bool is_hot() const { return hot_; }
  // Whether a cold bucket has had more than one check recently.
  [[nodiscard]] bool has_repeated_checks() const { return report_window_.checks > 1; }
  [[nodiscard]] double get_token_rate() const;
  [[nodiscard]] double get_typical_cost() const;
  [[nodiscard]] Time get_last_check_time() const { return last_check_at_; }

 private:
  struct Sample {
    double checks = 0;
    double tokens = 0;
    double seconds = 0;
    friend Sample operator+(const Sample& a, const Sample& b) {
      return {a.checks + b.checks, a.tokens + b.tokens, a.seconds + b.seconds};
    }
  };

  bool update_cold_estimate(Time now);
  [[nodiscard]] static bool is_rate_change(const Sample& sample, const Sample& history);
  [[nodiscard]] double get_mean_gap_seconds() const;
  void reset_history(Sample sample);
  void start_window(Time now);

  Sample current_window_;  // Since the last update.
  double change_threshold_ = 1;
  // The pool pays an outlier cost, which must not cause a lease that would then be unused.
  double max_cost_ = kMaxTokens.to_double();
  Time last_check_at_;
  bool hot_ = false;
  Time updated_at_;
  Duration idle_timeout_{};  // With no check for this long, the bucket becomes cold.
  Sample report_window_;     // Before that, since the last report.
  Sample history_window_;    // Before that, with decay.
};

}  // namespace allot::agent
