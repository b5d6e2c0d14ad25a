#pragma once

#include <absl/container/btree_map.h>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/meter/limit.h"

namespace allot {

inline constexpr std::size_t kMaxNameBytes = 128;
inline constexpr std::size_t kMaxKeyBytes = 512;
inline constexpr std::size_t kMaxTiers = 64;
inline constexpr std::size_t kMaxBudgets = 100'000;
inline constexpr std::size_t kMaxOverrides = 1'000'000;  // Per budget.

enum class Enforcement : std::uint8_t { kLeased, kExact, kLocal };
enum class OutagePolicy : std::uint8_t { kFallback, kDeny, kAllow };

struct Period {
  Duration length = std::chrono::seconds(1);  // 31 days if monthly.
  bool monthly = false;
  std::string text = "1s";  // As the user wrote it.
  bool operator==(const Period&) const = default;
};

// kApi once the API has written an override. Stores persist these numbers; release 0.2.0 stored
// none.
enum class OverrideSource : std::uint8_t { kUnknown = 0, kApi = 1, kFile = 2 };

// The limit of a tier or an override. `period` defaults to the budget's and `burst` to `limit`.
struct LimitSpec {
  Tokens limit;
  std::optional<Period> period;
  std::optional<Tokens> burst;
  bool unlimited = false;
  OverrideSource source = OverrideSource::kUnknown;  // Only a coordinator's overrides have one.
  bool operator==(const LimitSpec&) const = default;
};

struct EnvoyMatch {
  struct Entry {
    std::string key;
    std::optional<std::string> value;  // Entries with no value form the bucket's key.
    bool operator==(const Entry&) const = default;
  };
  std::string domain;
  std::vector<Entry> descriptor;
  // A descriptor's own hits_addend is recorded, as debt, even when it exceeds what remains.
  bool charge_denied = true;
  bool operator==(const EnvoyMatch&) const = default;
};

// A validated budget, with defaults filled in.
struct Budget {
  std::string name;
  Kind kind = Kind::kTokenBucket;
  Tokens limit;
  Tokens burst;  // Token buckets only.
  Period period;
  absl::TimeZone time_zone;  // Fixed windows only.
  bool per_key = false;
  std::int64_t max_keys = 10'000'000;
  std::map<std::string, LimitSpec, std::less<>> tiers;
  Enforcement enforcement = Enforcement::kLeased;
  OutagePolicy on_outage = OutagePolicy::kFallback;
  bool shadow = false;
  std::string key_header;  // The header with the gate's key; empty for the client's address.
  std::optional<EnvoyMatch> envoy;
  bool operator==(const Budget&) const = default;
};

// Indexed by key. Heterogeneous lookup requires absl::string_view.
using Overrides = absl::btree_map<std::string, LimitSpec>;

// Returns one bucket's limit: the override of `key`, else that of `tier`, else the budget's.
Limit resolve_limit(const Budget& budget, const Overrides& overrides, std::string_view key,
                    std::string_view tier);

// An interned tier name of one budget, stable across updates of that budget. 0 means no tier.
using TierId = std::uint32_t;
class TierNames {
 public:
  TierId intern_name(std::string_view name);
  [[nodiscard]] std::optional<TierId> find(std::string_view name) const;
  [[nodiscard]] const std::string& get_name(TierId id) const { return names_[id]; }

 private:
  std::vector<std::string> names_{""};
};

}  // namespace allot
