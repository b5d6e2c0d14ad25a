#include "agent/core/bucket/ledger.h"

#include <algorithm>
#include <limits>
#include <span>

namespace allot::agent {
namespace {

// A receipt waits for a commit, and none comes while the coordinator's store is failing.
constexpr Duration kReceiptTimeout = std::chrono::seconds(1);
// With this many awaiting their receipts, new amounts are collected for one report interval.
constexpr std::size_t kMaxImmediateAdjustments = 16;

}  // namespace

// The part that the coordinator did not record is refunded first, at no credit.
Refund LedgerItem::take_refund(Tokens amount) {
  Tokens& spent = record.adjustment.fallback_spent_tokens;
  amount = std::min(amount, spent);
  const Tokens unrecorded = std::min(amount, receipt->unrecorded_tokens);
  spent -= amount;
  receipt->unrecorded_tokens -= unrecorded;
  return {std::min(amount - unrecorded, kMaxTokens), receipt->recorded_at};
}

// The id derives from that of `confirmed`, because after a crash a later process may repeat this.
Ledger::Item Ledger::add_deferred_refund(LedgerItem& confirmed) {
  const Refund refund = confirmed.take_refund(confirmed.record.deferred_refund);
  if (!refund.tokens) return nullptr;
  const LedgerRecord& record = confirmed.record;
  const AdjustmentId& confirmed_id = record.adjustment.id;
  const AdjustmentId id{hash_bytes(std::to_string(confirmed_id.sequence), confirmed_id.source), 1};
  LedgerRecord refund_record{{.id = id, .refunds = {refund}},
                             record.budget,
                             record.budget_id,
                             record.key,
                             record.updated_at};
  auto item = std::make_shared<LedgerItem>(
      LedgerItem{std::move(refund_record), confirmed.bucket_index, confirmed.shard, true});
  if (!items_.emplace(id, item).second) return nullptr;
  ++shard_counts_[item->shard];
  record_change(*item);
  return item;
}

void Ledger::add(const Item& item) {
  const AdjustmentId id = item->record.adjustment.id = {incarnation_, ++last_sequence_};
  items_.emplace_hint(items_.end(), id, item);
  ++shard_counts_[item->shard];
}

void Ledger::record_change(LedgerItem& item) {
  if (persistent_ && !std::exchange(item.changed, true))
    changed_ids_.push_back(item.record.adjustment.id);
}

void Ledger::erase(LedgerItem& item) {
  --shard_counts_[item.shard];
  item.record.erased = true;
  if (item.saved) return record_change(item);
  items_.erase(AdjustmentId(item.record.adjustment.id));
}

Ledger::Item Ledger::find(const AdjustmentId& id) const {
  const auto found = items_.find(id);
  const bool attached =
      found != items_.end() && !found->second->record.erased && !restored_ids_.contains(id);
  return attached ? found->second : nullptr;
}

bool Ledger::has_items(ShardSet shards) const {
  for (const std::uint32_t shard : shards) {
    if (shard_counts_[shard] > 0) return true;
  }
  return false;
}

LedgerTotals Ledger::get_totals() const {
  LedgerTotals totals;
  for (const auto& [id, item] : items_) {
    if (item->record.erased) continue;
    const Adjustment& adjustment = item->record.adjustment;
    ++totals.adjustment_count;
    totals.spent_tokens += (adjustment.charge + adjustment.fallback_spent_tokens).to_double();
    totals.refunded_tokens += item->record.deferred_refund.to_double();
    for (const Refund& refund : adjustment.refunds)
      totals.refunded_tokens += refund.tokens.to_double();
  }
  return totals;
}

void Ledger::get_watermarks(std::vector<AdjustmentId>& watermarks) const {
  const auto add_watermark = [&](Incarnation source, std::uint64_t next_sequence) {
    const auto oldest = items_.lower_bound({source, 0});
    const bool has_item = oldest != items_.end() && oldest->first.source == source;
    watermarks.push_back(has_item ? oldest->first : AdjustmentId{source, next_sequence});
  };
  watermarks.clear();
  if (last_sequence_ > 0) add_watermark(incarnation_, last_sequence_ + 1);
  for (const Incarnation source : earlier_sources_)
    add_watermark(source, std::numeric_limits<std::uint64_t>::max());
}

void Ledger::restore(std::vector<LedgerRecord> records) {
  for (LedgerRecord& record : records) {
    const AdjustmentId id = record.adjustment.id;
    if (items_.contains(id)) continue;
    const std::uint32_t shard = compute_shard(compute_shard_seed(record.budget), record.key);
    items_[id] = std::make_shared<LedgerItem>(
        LedgerItem{.record = std::move(record), .shard = shard, .sealed = true, .saved = true});
    ++shard_counts_[shard];
    restored_ids_.insert(id);
    if (!std::ranges::contains(earlier_sources_, id.source)) earlier_sources_.push_back(id.source);
    // A source with no watermark keeps its receipts until they expire.
    if (earlier_sources_.size() == kMaxWatermarks) earlier_sources_.erase(earlier_sources_.begin());
  }
}

Ledger::Item Ledger::take_restored() {
  if (restored_ids_.empty()) return nullptr;
  return items_.at(restored_ids_.extract(restored_ids_.begin()).value());
}

std::vector<LedgerRecord> Ledger::take_changes() {
  std::vector<LedgerRecord> changes;
  for (; !changed_ids_.empty() && changes.size() < kMaxChangeCount; changed_ids_.pop_front()) {
    const auto found = items_.find(changed_ids_.front());
    if (found == items_.end()) continue;
    LedgerItem& item = *found->second;
    item.changed = false;
    item.saved = true;
    changes.push_back(item.record);
    if (item.record.erased) erasing_ids_.push_back(found->first);
  }
  has_backlog_ = has_changes();
  return changes;
}

void Ledger::confirm_saved() {
  for (const AdjustmentId& id : std::exchange(erasing_ids_, {})) items_.erase(id);
}

void AdjustmentQueue::add(Ledger::Item item) {
  if (item->sealed) resend_at_ = Time();
  items_.insert(items_.end() - (get_open_item() ? 1 : 0), std::move(item));
}

void AdjustmentQueue::erase(LedgerItem& item, Ledger& ledger) {
  ledger.erase(item);
  std::erase_if(items_, [&](const Ledger::Item& each) { return each.get() == &item; });
  if (empty() || !items_.front()->sealed) resend_at_ = kNever;
}

void AdjustmentQueue::clear(Ledger& ledger) {
  while (!empty()) erase(*items_.back(), ledger);
}

Time AdjustmentQueue::get_due_time(bool reports_regularly) const {
  if (empty() || items_.back()->sealed || items_.size() > kMaxAdjustments) return resend_at_;
  if (reports_regularly && !items_.back()->record.adjustment.has_spending()) return resend_at_;
  return items_.size() > kMaxImmediateAdjustments ? std::min(resend_at_, sent_at_ + kReportInterval)
                                                  : Time();
}

void AdjustmentQueue::write_report(BucketReport& report, Time now) {
  const bool resend = now >= resend_at_;
  const std::size_t count = std::min(items_.size(), kMaxAdjustments);
  for (std::size_t index = 0; index < count; ++index) {
    LedgerItem& item = *items_[index];
    if (item.sent && !resend) continue;
    item.sealed = item.sent = true;
    Adjustment& adjustment = report.adjustments.emplace_back(item.record.adjustment);
    const auto is_same_source = [&](const Ledger::Item& earlier) {
      return earlier->record.adjustment.id.source == adjustment.id.source;
    };
    const auto previous = std::ranges::find_last_if(std::span(items_).first(index), is_same_source);
    adjustment.previous_sequence =
        previous.empty() ? 0 : previous.front()->record.adjustment.id.sequence;
  }
  if (report.adjustments.empty()) return;
  sent_at_ = now;
  if (resend || resend_at_ == kNever || report.adjustments.size() == count)
    resend_at_ = now + kReceiptTimeout;
}

void AdjustmentQueue::schedule_resend(Time time) {
  for (const Ledger::Item& item : items_) {
    if (std::exchange(item->sent, false)) resend_at_ = std::min(resend_at_, time);
  }
}

}  // namespace allot::agent
