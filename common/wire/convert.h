#pragma once

#include <string>

#include "common/meter/meter.h"
#include "common/wire/codec.h"
#include "common/wire/link.pb.h"

// Conversion between the types of messages.h and link.proto.
namespace allot::wire {

inline constexpr std::int64_t kForeverOnWire = -1;

// `out` must be cleared.
void write(const Adjustment& in, pb::Adjustment& out);
void write(const AgentFrame& in, pb::AgentFrame& out);
void write(const CoordinatorFrame& in, pb::CoordinatorFrame& out);

// Sets every field of `out`, or throws InvalidFrameError or InvalidInput.
void read(const pb::Adjustment& in, Adjustment& out);
void read(const pb::AgentFrame& in, AgentFrame& out);
void read(const pb::CoordinatorFrame& in, CoordinatorFrame& out);

// Each function below converts a decoded value, or throws InvalidFrameError that names `field`.

// Small enough that sums of a few times and durations cannot overflow.
inline constexpr Duration kMaxWireDuration = std::chrono::years(20'000);

[[noreturn]] inline void throw_out_of_range(const char* field) {
  throw InvalidFrameError(std::string(field) + " is out of range");
}

inline void require_in_range(bool condition, const char* field) {
  if (!condition) throw_out_of_range(field);
}

inline Tokens to_tokens(std::uint64_t count, const char* field, Tokens max = kMaxTokens) {
  require_in_range(count <= static_cast<std::uint64_t>(max.count()), field);
  return Tokens(static_cast<std::int64_t>(count));
}

inline RateFraction to_rate_fraction(std::uint64_t count, const char* field) {
  require_in_range(count <= static_cast<std::uint64_t>(kFullRate.count()), field);
  return RateFraction(static_cast<std::int64_t>(count));
}

inline ScaledTokens to_scaled_tokens(std::uint64_t low, std::uint64_t high, const char* field) {
  const unsigned __int128 count = static_cast<unsigned __int128>(high) << 64 | low;
  require_in_range(count <= static_cast<unsigned __int128>(1) << 116, field);
  return ScaledTokens(static_cast<__int128>(count));
}

inline double to_estimate(double value, const char* field) {
  require_in_range(value >= 0 && value <= 1e30, field);
  return value;
}

inline Duration to_duration(std::int64_t micros, const char* field,
                            Duration max = kMaxWireDuration) {
  require_in_range(micros >= 0 && micros <= max.count(), field);
  return Duration(micros);
}

inline Duration to_duration_or_forever(std::int64_t micros, const char* field) {
  return micros == kForeverOnWire ? kForever : to_duration(micros, field);
}

inline Duration to_time_since_epoch(std::int64_t micros, const char* field) {
  require_in_range(micros >= -kMaxWireDuration.count() && micros <= kMaxWireDuration.count(),
                   field);
  return Duration(micros);
}

template <class Enum>
Enum to_enum(std::uint32_t value, Enum last, const char* field) {
  require_in_range(value <= static_cast<std::uint32_t>(last), field);
  return static_cast<Enum>(value);
}

inline const std::string& validate_length(const std::string& bytes, std::size_t max,
                                          const char* field) {
  require_in_range(bytes.size() <= max, field);
  return bytes;  // NOLINT(bugprone-return-const-ref-from-parameter): a message owns it.
}

// Reads a repeated field into the existing items of `out`, to reuse their memory.
template <class In, class Out, class Read>
void read_repeated(const In& in, Out& out, std::size_t max, const char* field, Read read_item) {
  require_in_range(static_cast<std::size_t>(in.size()) <= max, field);
  out.resize(in.size());
  for (int i = 0; i < in.size(); ++i) read_item(in[i], out[i]);
}

// Exceeds the item count of any valid frame.
inline constexpr std::size_t kMaxRepeatedItems = kTargetFrameBytes / 8;

}  // namespace allot::wire
