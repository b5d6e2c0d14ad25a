#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/base/units.h"

// The input of a link target: a sequence of events for one core.
namespace allot::fuzz {

struct ScriptStep {
  std::uint8_t delay_selector = 0;  // Selects the delay before the step.
  std::uint8_t action = 0;          // Selects a local operation on the core.
  std::string frame;                // Received after `action`, unless empty.

  [[nodiscard]] Duration get_delay() const;
};
using Script = std::vector<ScriptStep>;

// Accepts any `bytes`.
Script parse_script(std::string_view bytes);
std::string serialize_script(const Script& script);

// Sets a few numeric fields of the frames to extreme values and keeps the enclosing lengths valid,
// which byte-level mutations rarely do.
std::string mutate_to_extremes(std::string_view script_bytes, unsigned seed);

}  // namespace allot::fuzz
