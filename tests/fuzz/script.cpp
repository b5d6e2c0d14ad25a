#include "tests/fuzz/script.h"

#include <google/protobuf/unknown_field_set.h>

#include <array>
#include <bit>
#include <random>

namespace allot::fuzz {
namespace {

using namespace std::chrono_literals;
using google::protobuf::UnknownField;

constexpr std::size_t kStepHeaderBytes = 4;
constexpr std::size_t kMaxSteps = 256;

std::uint64_t draw_extreme_value(std::minstd_rand& random) {
  const std::uint64_t boundary = random() % 4 == 0 ? static_cast<std::uint64_t>(kMaxTokens.count())
                                                   : std::uint64_t{1} << (random() % 64);
  return random() % 8 == 0 ? 0 : boundary - (random() % 2);
}

void mutate_message(std::string& message, std::minstd_rand& random) {
  google::protobuf::UnknownFieldSet fields;
  if (!fields.ParseFromString(message) || fields.empty()) return;
  UnknownField& field = *fields.mutable_field(static_cast<int>(random() % fields.field_count()));
  if (random() % 8 == 0) {
    // Protobuf omits fields whose value is 0, so they can only be mutated by adding them.
    fields.AddVarint(static_cast<int>(1 + (random() % 20)), draw_extreme_value(random));
  } else if (field.type() == UnknownField::TYPE_VARINT) {
    field.set_varint(draw_extreme_value(random));
  } else if (field.type() == UnknownField::TYPE_FIXED64) {
    const auto value = static_cast<double>(draw_extreme_value(random));
    field.set_fixed64(std::bit_cast<std::uint64_t>(random() % 2 == 0 ? value : 1 / (value + 1)));
  } else if (field.type() == UnknownField::TYPE_LENGTH_DELIMITED) {
    mutate_message(*field.mutable_length_delimited(), random);
  }
  fields.SerializeToString(&message);
}

}  // namespace

Duration ScriptStep::get_delay() const {
  static constexpr std::array<Duration, 8> kDelays{0us, 1us, 1ms, 20ms, 260ms, 6s, 11min, 960h};
  return kDelays[delay_selector % kDelays.size()];
}

Script parse_script(std::string_view bytes) {
  Script script;
  while (bytes.size() >= kStepHeaderBytes && script.size() < kMaxSteps) {
    const auto byte = [&](std::size_t n) { return static_cast<std::uint8_t>(bytes[n]); };
    const std::string_view frame = bytes.substr(kStepHeaderBytes, byte(2) + (byte(3) * 256));
    script.push_back({byte(0), byte(1), std::string(frame)});
    bytes.remove_prefix(kStepHeaderBytes + frame.size());
  }
  return script;
}

std::string serialize_script(const Script& script) {
  std::string bytes;
  for (const auto& [delay_selector, action, frame] : script) {
    bytes += {static_cast<char>(delay_selector), static_cast<char>(action),
              static_cast<char>(frame.size()), static_cast<char>(frame.size() / 256)};
    bytes += frame;
  }
  return bytes;
}

std::string mutate_to_extremes(std::string_view script_bytes, unsigned seed) {
  std::minstd_rand random(seed);
  Script script = parse_script(script_bytes);
  for (std::size_t n = 0; n < std::min<std::size_t>(script.size(), 3); ++n) {
    mutate_message(script[random() % script.size()].frame, random);
  }
  return serialize_script(script);
}

}  // namespace allot::fuzz
