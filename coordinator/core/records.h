#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/meter/meter.h"
#include "common/wire/messages.h"
#include "common/wire/shard.h"

// The records that the core persists. Times are on the store's clock, which is the `now` passed to
// the core. It never runs backwards or faster than real time, even across restarts.
namespace allot::coordinator {

// The position of a CatalogUpdate in a cluster's catalog log.
using CatalogLogIndex = std::uint64_t;

struct Revision {
  Generation generation = 0;
  Time effective_at;
  std::shared_ptr<const Budget> budget;
  bool reset = false;  // This revision refilled every bucket.
};

struct BudgetRecord {
  BudgetId id = 0;
  // Oldest first; the last is current. A budget change takes constant time because each
  // BucketRecord is converted through the revisions when it is next read.
  std::vector<Revision> revisions;
};

struct BucketRecord {
  Generation generation = 0;  // Of the Revision that `spent` was counted under.
  std::string tier;
  Tokens spent;
  std::uint32_t fraction = 0;  // Spent in addition to `spent`, in units of 2^-32 tokens.
  Time at;
  std::vector<SpendSample> spend_samples;
  // Up to `write_ahead_tokens` more tokens, and the full rate, may be spent until `valid_until`
  // without a new record. A `valid_until` of Time() allows no spending.
  Tokens write_ahead_tokens;
  Time valid_until;
  Tokens clamped;  // MeterState::clamped, rounded up.
  double clamped_per_second = 0;
  // A token bucket's burst, set if an override may be about to change it: the record is read under
  // the override stored at that time. If set, `clamped_per_second` is at least the bucket's rate.
  std::optional<Tokens> burst;
  // The last applied adjustment of each source that may resend it. They are part of this record so
  // that they are stored atomically with their effect.
  std::vector<Receipt> receipts;
  bool operator==(const BucketRecord&) const = default;
};

// Converts `record`, of a budget of `kind`, to a clock that is `offset` ahead.
inline void apply_clock_offset(BucketRecord& record, Kind kind, Duration offset) {
  if (offset == Duration()) return;
  // A time before the clock's origin is rounded up, which only delays refill.
  const auto shift_time = [&](Time& time) { time = std::max(time + offset, Time(Duration(1))); };
  // A fixed window's `at` is a wall-clock time.
  if (kind != Kind::kFixedWindow) shift_time(record.at);
  if (record.valid_until != Time()) shift_time(record.valid_until);
  for (SpendSample& sample : record.spend_samples) shift_time(sample.timestamp);
  for (Receipt& receipt : record.receipts) shift_time(receipt.recorded_at);
}

struct AgentRecord {
  Incarnation incarnation = 0;
  std::string name;
  std::string version;
  std::optional<Time> lost_at;  // Set once all its leases have expired.
  bool operator==(const AgentRecord&) const = default;
};

// Each timestamp admits the agents of other stores whose last contact with their store preceded it.
struct StoreIdentity {
  StoreId id = 0;
  std::optional<WallTime> bootstrapped_at;  // When --budgets created the store.
  std::optional<WallTime> restored_at;      // When it was restored from a backup with no store id.
  std::optional<WallTime> adopted_at;       // When an admin last ran `allotctl adopt`.
  bool operator==(const StoreIdentity&) const = default;
};

// One store transaction, or one page of a backup. The fields are applied in declaration order.
struct WriteBatch {
  Time clock;
  bool clean_shutdown = false;  // The coordinator is stopping, and all its state is now stored.
  Generation generation = 0;
  std::uint64_t catalog_version = 0;
  std::vector<AgentRecord> agents;
  std::vector<Incarnation> deleted_agents;
  // A record of std::nullopt deletes the stored one.
  std::vector<std::pair<BucketId, std::optional<BucketRecord>>> bucket_records;
  std::vector<BudgetId> purged_budget_ids;   // Deletes all their bucket records.
  std::vector<std::string> deleted_budgets;  // Deletes their overrides too.
  std::vector<BudgetRecord> budgets;         // Each replaces the budget of the same name.
  std::vector<OverrideDelta> overrides;
  StoreId store_id = 0;  // Only in the pages of a backup.
};

// An atomic list of catalog edits, and one entry of a cluster's catalog log. The fields that it
// shares with WriteBatch have the same meaning.
struct CatalogUpdate {
  Time clock;
  Generation generation = 0;
  std::uint64_t catalog_version = 0;
  std::vector<BudgetId> purged_budget_ids;
  std::vector<std::string> deleted_budgets;
  std::vector<BudgetRecord> budgets;
  std::vector<OverrideDelta> overrides;
  std::vector<BucketId> resets;   // The buckets that their owners must refill.
  CatalogLogIndex log_index = 0;  // 0 until it is proposed to a cluster.
};

// A store's contents, except for the bucket records. Opening a store clears its `clean_shutdown`.
struct Snapshot {
  bool clean_shutdown = true;
  Generation generation = 0;
  std::uint64_t catalog_version = 0;
  std::vector<AgentRecord> agents;
  std::vector<BudgetRecord> budgets;
  std::vector<OverrideDelta> overrides;
  CatalogLogIndex log_index = 0;
  StoreIdentity identity;
};

}  // namespace allot::coordinator
