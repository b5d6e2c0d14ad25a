#include "tests/sim/check/reference_limiter.h"

#include <algorithm>
#include <cmath>

namespace allot::check {

double ReferenceLimiter::advance_usage(Micros time, double limit, double burst) {
  const Micros last = updated_at_ == Micros::min() ? time : updated_at_;
  updated_at_ = time;
  const auto period = static_cast<double>(history_->period.count());
  if (history_->kind == LimitKind::kTokenBucket) {
    spent_ = std::clamp(spent_ - limit * static_cast<double>((time - last).count()) / period, 0.0,
                        burst);
    return spent_;
  }
  if (history_->kind == LimitKind::kSlidingLog || history_->kind == LimitKind::kConcurrency) {
    for (; !expirations_.empty() && expirations_.begin()->first <= time;
         expirations_.erase(expirations_.begin())) {
      spent_ -= expirations_.begin()->second;
    }
    return spent_;
  }
  if (const std::int64_t passed =
          history_->get_window_index(time) - history_->get_window_index(last);
      passed > 0) {
    previous_spent_ = passed == 1 && history_->kind == LimitKind::kSlidingWindow ? spent_ : 0;
    spent_ = 0;
  }
  const auto elapsed = static_cast<double>(((time + history_->phase) % history_->period).count());
  return spent_ + std::floor(previous_spent_ * (period - elapsed) / period);
}

bool ReferenceLimiter::try_admit(Micros time, double cost, Micros hold_duration) {
  const double limit = fraction_ * history_->get_max_limit(time, time);
  const double capacity =
      history_->kind == LimitKind::kTokenBucket ? fraction_ * history_->get_max_burst(time) : limit;
  if (advance_usage(time, limit, capacity) + cost > capacity + 1e-9) return false;
  spent_ += cost;
  if (history_->kind == LimitKind::kSlidingLog) expirations_.emplace(time + history_->period, cost);
  if (history_->kind == LimitKind::kConcurrency) expirations_.emplace(time + hold_duration, cost);
  return true;
}

}  // namespace allot::check
