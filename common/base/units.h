#pragma once

#include <chrono>
#include <compare>
#include <cstdint>

namespace allot {

using Duration = std::chrono::microseconds;

// The clock tag of one process's Time. It has no now(): the cores receive the time as an argument.
struct MonotonicClock {
  using duration = Duration;
};
using Time = std::chrono::time_point<MonotonicClock, Duration>;

inline constexpr Time kNever = Time::max();
inline constexpr Duration kForever = Duration::max();

constexpr double to_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

// A strongly typed integer: only quantities with the same `Tag` can be combined.
template <class Tag, class Rep>
class Quantity {
 public:
  constexpr Quantity() = default;
  constexpr explicit Quantity(Rep count) : count_(count) {}

  [[nodiscard]] constexpr Rep count() const { return count_; }
  // For estimates only. Accounting uses integers.
  [[nodiscard]] constexpr double to_double() const { return static_cast<double>(count_); }
  constexpr explicit operator bool() const { return count_ != 0; }

  constexpr Quantity& operator+=(Quantity other) { return *this = *this + other; }
  constexpr Quantity& operator-=(Quantity other) { return *this = *this - other; }
  friend constexpr Quantity operator+(Quantity a, Quantity b) {
    return Quantity(a.count_ + b.count_);
  }
  friend constexpr Quantity operator-(Quantity a, Quantity b) {
    return Quantity(a.count_ - b.count_);
  }
  friend constexpr Quantity operator*(Quantity a, Rep n) { return Quantity(a.count_ * n); }
  friend constexpr Quantity operator/(Quantity a, Rep n) { return Quantity(a.count_ / n); }
  friend constexpr auto operator<=>(Quantity, Quantity) = default;

 private:
  Rep count_ = 0;
};

// A number of tokens, or a capacity in tokens.
using Tokens = Quantity<struct TokensTag, std::int64_t>;
inline constexpr Tokens kMaxTokens{1'000'000'000'000'000};

// A fraction of a budget's rate, in units of 2^-18.
using RateFraction = Quantity<struct RateFractionTag, std::int64_t>;
inline constexpr RateFraction kFullRate{1 << 18};

// Tokens in fixed point, such that any RateFraction refills an integer amount per microsecond. The
// scale depends on the budget's period: see Limit::get_scale().
using ScaledTokens = Quantity<struct ScaledTokensTag, __int128>;

}  // namespace allot
