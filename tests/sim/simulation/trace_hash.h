#pragma once

#include "agent/core/check.h"
#include "coordinator/core/records.h"

namespace allot::sim {

// A hash of every frame, commit and decision of a run, with their virtual times. A code change that
// preserves it has not changed the behaviour of that run.
class TraceHash {
 public:
  void add(Time now, std::string_view encoded_frame);
  void add(Time now, const coordinator::WriteBatch& batch);
  void add(Time now, const agent::Decision& decision);
  [[nodiscard]] std::uint64_t get() const { return hash_; }

 private:
  // Each value is text, or an object with no padding.
  void mix(const auto&... values);

  std::uint64_t hash_ = 0;
};

}  // namespace allot::sim
