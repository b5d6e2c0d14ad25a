#include "common/budget/schema.h"

#include <absl/strings/ascii.h>

#include <format>

#include "common/process/log.h"

namespace allot {
namespace document {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxPeriodBytes = 32;
constexpr Duration kDay = std::chrono::days(1);

constexpr auto kUnits = std::to_array<std::pair<std::string_view, Duration>>(
    {{"ms", 1ms},       {"s", 1s},      {"sec", 1s},     {"secs", 1s},       {"second", 1s},
     {"seconds", 1s},   {"m", 1min},    {"min", 1min},   {"mins", 1min},     {"minute", 1min},
     {"minutes", 1min}, {"h", 1h},      {"hour", 1h},    {"hours", 1h},      {"d", kDay},
     {"day", kDay},     {"days", kDay}, {"w", 7 * kDay}, {"week", 7 * kDay}, {"weeks", 7 * kDay}});

constexpr std::size_t kMaxDescriptorEntries = 16;
constexpr std::size_t kMaxEnvoyTextBytes = 256;

Tokens read_tokens(const Field& field) { return Tokens(field.read_integer(0, kMaxTokens.count())); }

[[noreturn]] void reject_for_kind(Kind kind, const Field& field, std::string_view reason) {
  field.fail(
      std::format("{}, and the kind is {}", reason, kKindNames.at(static_cast<std::size_t>(kind))));
}

// Reads the fields that budgets, tiers and overrides share.
LimitSpec read_limit_fields(const Field& field) {
  LimitSpec spec{.limit = read_tokens(field.require("limit"))};
  if (const auto per = field.find("per")) spec.period = read_period(*per);
  if (const auto burst = field.find("burst")) spec.burst = read_tokens(*burst);
  return spec;
}

void validate_limit_fields(const LimitSpec& spec, Kind kind, const Field& field) {
  if (spec.burst && kind != Kind::kTokenBucket) {
    reject_for_kind(kind, field.require("burst"), "only a token_bucket has a burst");
  }
  if (spec.period && kind == Kind::kConcurrency) {
    reject_for_kind(kind, field.require("per"), "a concurrency limit has no period");
  }
  if (spec.period && spec.period->monthly && kind != Kind::kFixedWindow) {
    reject_for_kind(kind, field.require("per"), "only a fixed_window can have a monthly period");
  }
}

// `extra_key` is an additional allowed field, which the caller reads.
LimitSpec read_limit_spec(const Field& field, std::string_view extra_key = {}) {
  field.validate_keys({"limit", "per", "burst", "unlimited"}, extra_key);
  const auto unlimited = field.find("unlimited");
  if (!unlimited || !unlimited->read_bool()) return read_limit_fields(field);
  for (const std::string_view key : {"limit", "per", "burst"}) {
    if (const auto other = field.find(key)) other->fail("cannot be combined with unlimited");
  }
  return {.unlimited = true};
}

LimitSpec read_limit_spec(const Field& field, Kind kind) {
  LimitSpec spec = read_limit_spec(field);
  validate_limit_fields(spec, kind, field);
  return spec;
}

void read_meter(const Field& field, Budget& budget) {
  if (const auto kind = field.find("kind"))
    budget.kind = static_cast<Kind>(kind->read_enum(kKindNames));
  const LimitSpec spec = read_limit_fields(field);
  validate_limit_fields(spec, budget.kind, field);
  budget.limit = spec.limit;
  budget.burst = spec.burst.value_or(spec.limit);
  budget.period = spec.period.value_or(Period());
  if (const auto zone = field.find("time_zone")) {
    if (budget.kind != Kind::kFixedWindow) {
      reject_for_kind(budget.kind, *zone, "only a fixed_window follows a calendar");
    }
    const std::string& name = zone->read_string(kMaxNameBytes);
    budget.time_zone = zone->with_error_path([&] { return load_time_zone(name); });
  }
}

void read_policies(const Field& field, Budget& budget) {
  if (const auto enforcement = field.find("enforcement")) {
    budget.enforcement = static_cast<Enforcement>(enforcement->read_enum(kEnforcementNames));
  }
  if (const auto on_outage = field.find("on_outage")) {
    budget.on_outage = static_cast<OutagePolicy>(on_outage->read_enum(kOutagePolicyNames));
  } else if (budget.enforcement == Enforcement::kExact || budget.kind == Kind::kSlidingLog ||
             budget.kind == Kind::kConcurrency) {
    budget.on_outage = OutagePolicy::kDeny;
  }
  if (const auto shadow = field.find("shadow")) budget.shadow = shadow->read_bool();
}

std::string read_key_header(const Field& field) {
  const std::string& text = field.read_string(kKeyFromHeader.size() + kMaxNameBytes);
  if (text == kKeyFromClientIp) return "";
  std::string header = text.starts_with(kKeyFromHeader) ? text.substr(kKeyFromHeader.size()) : "";
  if (!has_only_characters(header, "!#$%&'*+-.^_`|~"))
    field.fail_expecting("client_ip or header:NAME");
  return header;
}

EnvoyMatch read_envoy_match(const Field& field, bool per_key) {
  field.validate_keys({"domain", "descriptor", "charge_denied"});
  EnvoyMatch match{.domain = field.require("domain").read_string(kMaxEnvoyTextBytes)};
  const Field descriptor = field.require("descriptor");
  for (const Field& entry : descriptor.read_items(kMaxDescriptorEntries)) {
    entry.validate_keys({"key", "value"});
    auto& added =
        match.descriptor.emplace_back(entry.require("key").read_string(kMaxEnvoyTextBytes));
    if (const auto value = entry.find("value"))
      added.value = value->read_string(kMaxEnvoyTextBytes);
  }
  if (match.descriptor.empty()) descriptor.fail("needs at least one entry");
  if (per_key &&
      std::ranges::all_of(match.descriptor, [](auto& entry) { return entry.value.has_value(); })) {
    descriptor.fail("a per_key budget needs an entry with no value, to form the key");
  }
  if (const auto charge = field.find("charge_denied")) match.charge_denied = charge->read_bool();
  return match;
}

void read_key_fields(const Field& field, Budget& budget) {
  if (const auto per_key = field.find("per_key")) budget.per_key = per_key->read_bool();
  if (const auto max_keys = field.find("max_keys"))
    budget.max_keys = max_keys->read_integer(1, kMaxTokens.count());
  if (const auto from = field.find("key_from")) budget.key_header = read_key_header(*from);
  if (const auto envoy = field.find("envoy"); envoy && !envoy->is_null()) {
    budget.envoy = read_envoy_match(*envoy, budget.per_key);
  }
}

void read_tiers(const Field& tiers, Budget& budget) {
  for (const Field& tier : tiers.read_members(kMaxTiers)) {
    tier.with_error_path([&] { validate_name(tier.get_key()); });
    budget.tiers.emplace(tier.get_key(), read_limit_spec(tier, budget.kind));
  }
}

}  // namespace

Period read_period(const Field& field) {
  // The text is stored without the spaces, which agents of release 0.2.0 reject.
  const std::string text(absl::StripAsciiWhitespace(field.read_string(kMaxPeriodBytes)));
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::string count = digits == 0 ? "1" : text.substr(0, digits);
  std::string unit = text.substr(digits);
  if (digits > 0 && unit.starts_with(' ')) unit.erase(0, 1);
  if (unit == "M") field.fail("M is ambiguous; write min or month");
  absl::AsciiStrToLower(&unit);
  if (unit == "month" && count == "1") return {.length = 31 * kDay, .monthly = true, .text = text};

  const auto* const found =
      std::ranges::find(kUnits, unit, &std::pair<std::string_view, Duration>::first);
  if (found == kUnits.end())
    field.fail_expecting("a period such as 500ms, 2.5s, 5m, 1h, 7d or month");
  const Duration length(scale_decimal(count, found->second.count()).value_or(0));
  if (length < 1ms || length > kMaxPeriod)
    field.fail_expecting("1ms to 366d, in integer microseconds");
  return {.length = length, .text = text};
}

Budget read_budget(std::string_view name, const Field& field, std::string_view extra_key) {
  field.with_error_path([&] { validate_name(name); });
  field.validate_keys({"limit", "per", "burst", "kind", "time_zone", "per_key", "max_keys", "tiers",
                       "enforcement", "on_outage", "shadow", "key_from", "envoy", "name"},
                      extra_key);
  if (const auto found = field.find("name"); found && found->read_string(kMaxNameBytes) != name) {
    found->fail_expecting(quote_untrusted(name));
  }
  Budget budget{.name = std::string(name)};
  read_meter(field, budget);
  read_policies(field, budget);
  read_key_fields(field, budget);
  if (const auto tiers = field.find("tiers")) read_tiers(*tiers, budget);
  return budget;
}

LimitSpec read_override(const Budget& budget, const Field& field) {
  if (!budget.per_key) field.fail("only a budget with per_key: true can have overrides");
  return read_limit_spec(field, budget.kind);
}

}  // namespace document

Budget parse_budget_json(std::string_view name, std::string_view json) {
  return document::read_budget(name, document::Field(document::parse_json(json)));
}

LimitSpec parse_override_json(const Budget& budget, std::string_view json) {
  return document::read_override(budget, document::Field(document::parse_json(json)));
}

LimitSpec parse_limit_spec_json(std::string_view json) {
  return document::read_limit_spec(document::Field(document::parse_json(json)));
}

LimitSpec parse_stored_limit_spec_json(std::string_view json) {
  const document::Node root = document::parse_json(json);
  const document::Field field(root);
  LimitSpec spec = document::read_limit_spec(field, "source");
  if (const auto source = field.find("source"))
    spec.source = static_cast<OverrideSource>(source->read_enum(document::kOverrideSourceNames));
  return spec;
}

}  // namespace allot
