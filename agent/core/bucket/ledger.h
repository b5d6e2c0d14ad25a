#pragma once

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>

#include <array>
#include <deque>
#include <memory>

#include "common/wire/messages.h"
#include "common/wire/shard.h"

namespace allot::agent {

// An adjustment, with all that a later process needs to send it.
struct LedgerRecord {
  Adjustment adjustment;
  std::string budget;
  BudgetId budget_id = 0;  // 0 if no coordinator had assigned one.
  std::string key;
  WallTime updated_at;
  // Of `adjustment.fallback_spent_tokens`. It is sent once a receipt gives the time of that
  // spending.
  Tokens deferred_refund;
  bool erased = false;  // In a list of changes: the record with this id is no longer needed.
  bool operator==(const LedgerRecord&) const = default;
};

struct LedgerTotals {
  std::size_t adjustment_count = 0;
  double spent_tokens = 0;
  double refunded_tokens = 0;
};

// A record and its state in this process. A ticket that spent in an outage shares ownership of it,
// to learn how its spending was recorded.
struct LedgerItem {
  LedgerRecord record;
  std::uint32_t bucket_index = 0;
  std::uint32_t shard = 0;
  bool sealed = false;   // It may have been sent, so its amounts are final.
  bool sent = false;     // On the current link, and not known to have been rejected.
  bool saved = false;    // A file may hold it.
  bool changed = false;  // Since it was last saved.
  std::optional<Receipt> receipt;

  // Removes up to `amount` from the fallback spending, and returns the refund that the coordinator
  // owes for it. Needs `receipt`.
  Refund take_refund(Tokens amount);
};

// Every adjustment that no coordinator has confirmed as durable, in the order of their ids. The
// buckets' AdjustmentQueues decide what is in them and when they are sent. Not thread-safe.
//
// With `persistent`, the driver saves take_changes() and then calls confirm_saved(). An item that
// a file may hold keeps its source's watermark down, because a later process would resend it.
class Ledger {
 public:
  using Item = std::shared_ptr<LedgerItem>;

  Ledger(Incarnation incarnation, bool persistent)
      : incarnation_(incarnation), persistent_(persistent) {}

  // Gives the item the next id of this process.
  void add(const Item& item);
  // Adds a sealed item with the deferred refund of `confirmed`. Returns null if there is none to
  // add.
  Item add_deferred_refund(LedgerItem& confirmed);
  void record_change(LedgerItem& item);
  void erase(LedgerItem& item);
  // Null unless it is attached to a bucket.
  [[nodiscard]] Item find(const AdjustmentId& id) const;
  [[nodiscard]] bool has_items(ShardSet shards) const;
  [[nodiscard]] LedgerTotals get_totals() const;
  void get_watermarks(std::vector<AdjustmentId>& watermarks) const;

  // Adds the saved records of earlier processes. Each then comes once from take_restored().
  void restore(std::vector<LedgerRecord> records);
  // In the order of their ids; null if there is none. The caller must attach or erase it.
  Item take_restored();

  // Returns at most kMaxChangeCount, because the caller blocks checks meanwhile.
  std::vector<LedgerRecord> take_changes();
  [[nodiscard]] bool has_changes() const { return !changed_ids_.empty(); }
  [[nodiscard]] bool has_backlog() const { return has_backlog_; }
  // All the changes that were taken so far are durable.
  void confirm_saved();

 private:
  static constexpr std::size_t kMaxChangeCount = 8192;

  Incarnation incarnation_;
  bool persistent_;
  std::uint64_t last_sequence_ = 0;
  absl::btree_map<AdjustmentId, Item> items_;
  absl::btree_set<AdjustmentId> restored_ids_;  // Not yet taken.
  std::array<std::size_t, kShardCount> shard_counts_{};
  std::deque<AdjustmentId> changed_ids_;
  bool has_backlog_ = false;  // The last take_changes() left some.
  std::vector<AdjustmentId> erasing_ids_;
  std::vector<Incarnation> earlier_sources_;
};

// One bucket's unconfirmed adjustments, oldest first. All but the last are sealed; new amounts go
// into the last while it is open. Not thread-safe.
class AdjustmentQueue {
 public:
  [[nodiscard]] bool empty() const { return items_.empty(); }
  // Null if there is none.
  [[nodiscard]] Ledger::Item get_open_item() const {
    return empty() || items_.back()->sealed ? nullptr : items_.back();
  }
  // A sealed item goes before the open one.
  void add(Ledger::Item item);
  void erase(LedgerItem& item, Ledger& ledger);
  void clear(Ledger& ledger);

  // When the adjustments need a report, or kNever. Refunds alone are not urgent if
  // `reports_regularly`.
  [[nodiscard]] Time get_due_time(bool reports_regularly) const;
  // Seals the open item, and appends those that have not been sent.
  void write_report(BucketReport& report, Time now);
  // What was sent may not have been applied, and is due again at `time`.
  void schedule_resend(Time time);

 private:
  std::vector<Ledger::Item> items_;
  Time sent_at_;
  Time resend_at_ = kNever;
};

}  // namespace allot::agent
