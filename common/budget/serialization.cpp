#include "common/budget/serialization.h"

#include <absl/strings/ascii.h>

#include <format>
#include <nlohmann/json.hpp>

#include "common/budget/schema.h"
#include "common/process/log.h"

namespace allot {
namespace {

using Json = nlohmann::ordered_json;

Json to_json_object(const LimitSpec& spec) {
  if (spec.unlimited) return {{"unlimited", true}};
  Json json{{"limit", spec.limit.count()}};
  if (spec.period) json["per"] = spec.period->text;
  if (spec.burst) json["burst"] = spec.burst->count();
  return json;
}

Json to_json_object(const EnvoyMatch& match) {
  Json entries = Json::array();
  for (const EnvoyMatch::Entry& entry : match.descriptor) {
    entries.push_back({{"key", entry.key}});
    if (entry.value) entries.back()["value"] = *entry.value;
  }
  Json json{{"domain", match.domain}, {"descriptor", entries}};
  // The default is omitted, because agents reject a budget with an unknown field.
  if (!match.charge_denied) json["charge_denied"] = false;
  return json;
}

std::string_view get_enum_name(std::span<const std::string_view> names, auto value) {
  return names[static_cast<std::size_t>(value)];
}

}  // namespace

void validate_name(std::string_view name) {
  if (document::has_only_characters(name, "_.:-") && absl::ascii_isalnum(name.front())) return;
  throw InvalidInput(std::format(
      "the name {} must be 1 to {} of A-Z a-z 0-9 _ . : - and start with a letter or digit",
      quote_untrusted(name), kMaxNameBytes));
}

void validate_key(std::string_view key) {
  if (!key.empty() && key.size() <= kMaxKeyBytes) return;
  throw InvalidInput(std::format("a key must be 1 to {} bytes, not {}", kMaxKeyBytes, key.size()));
}

absl::TimeZone load_time_zone(const std::string& name) {
  // LoadTimeZone also accepts paths, and machine-specific files such as localtime. None of those
  // starts with an uppercase letter.
  const bool is_valid_name = document::has_only_characters(name, "/_+-") &&
                             absl::ascii_isupper(name.front()) && !name.contains("//");
  absl::TimeZone zone;
  if (is_valid_name && absl::LoadTimeZone(name, &zone)) return zone;
  throw InvalidInput(
      std::format("{} is not an IANA time zone known to this machine, such as UTC or Europe/Paris",
                  quote_untrusted(name)));
}

std::string to_json(const Budget& budget) {
  Json json{{"name", budget.name},
            {"kind", get_enum_name(document::kKindNames, budget.kind)},
            {"limit", budget.limit.count()}};
  if (budget.kind != Kind::kConcurrency) json["per"] = budget.period.text;
  if (budget.kind == Kind::kTokenBucket) json["burst"] = budget.burst.count();
  if (budget.kind == Kind::kFixedWindow) json["time_zone"] = budget.time_zone.name();
  json["per_key"] = budget.per_key;
  json["max_keys"] = budget.max_keys;
  json["enforcement"] = get_enum_name(document::kEnforcementNames, budget.enforcement);
  json["on_outage"] = get_enum_name(document::kOutagePolicyNames, budget.on_outage);
  json["shadow"] = budget.shadow;
  json["key_from"] = budget.key_header.empty()
                         ? std::string(document::kKeyFromClientIp)
                         : std::string(document::kKeyFromHeader) + budget.key_header;
  for (const auto& [name, tier] : budget.tiers) json["tiers"][name] = to_json_object(tier);
  if (budget.envoy) json["envoy"] = to_json_object(*budget.envoy);
  return json.dump();
}

std::string to_json(const LimitSpec& spec) { return to_json_object(spec).dump(); }

std::string to_stored_json(const LimitSpec& spec) {
  Json json = to_json_object(spec);
  if (spec.source != OverrideSource::kUnknown)
    json["source"] = get_enum_name(document::kOverrideSourceNames, spec.source);
  return json.dump();
}

bool is_utf8(std::string_view bytes) {
  if (std::ranges::all_of(bytes, [](unsigned char c) { return c < 0x80; })) return true;
  const Json text(bytes);
  return text.dump(-1, ' ', false, Json::error_handler_t::ignore) ==
         text.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace allot
