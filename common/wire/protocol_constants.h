#pragma once

#include "common/base/units.h"

// Constants that both ends of the link rely on.
namespace allot {

inline constexpr std::uint32_t kProtocolVersion = 1;

// How often an agent reports a hot bucket.
inline constexpr Duration kReportInterval = std::chrono::milliseconds(250);
inline constexpr Duration kLeaseTtl = std::chrono::seconds(5);
// A disconnected agent keeps its fallback fraction and its fleet membership for this duration.
inline constexpr Duration kFallbackTtl = std::chrono::minutes(10);
inline constexpr Duration kMaxTicketTtl = std::chrono::hours(24);

inline constexpr std::size_t kMaxCoordinators = 64;

// The rates of two clocks may differ by 1 / kDriftDivisor.
inline constexpr std::int64_t kDriftDivisor = 2000;
// Return an upper and a lower bound on what another clock measures during `duration`.
constexpr Duration add_drift_margin(Duration duration) {
  return duration + duration / kDriftDivisor + Duration(1);
}
constexpr Duration subtract_drift_margin(Duration duration) {
  return duration - duration / kDriftDivisor - Duration(1);
}

// No item is added to a frame once its encoded size may reach this value.
inline constexpr std::size_t kTargetFrameBytes = std::size_t{1} << 20;
// The maximum token requests and adjustments in one report, and refunds in one adjustment.
inline constexpr std::size_t kMaxTokenRequests = 4096;
inline constexpr std::size_t kMaxAdjustments = 256;
inline constexpr std::size_t kMaxRefunds = 16;
// The maximum watermarks in one frame.
inline constexpr std::size_t kMaxWatermarks = 32;

}  // namespace allot
