#include "coordinator/core/catalog/catalog.h"

#include <algorithm>

namespace allot::coordinator {
namespace {

bool ranks_before(std::string_view key, Tokens count, const TopKeys::KeyCount& other) {
  return count != other.count ? count > other.count : key < other.key;
}

}  // namespace

bool TopKeys::can_insert(std::string_view key, Tokens count) const {
  return count > Tokens() && (keys_.size() < kMaxSize || ranks_before(key, count, keys_.back()));
}

void TopKeys::overwrite_key(std::string_view key, Tokens count) {
  KeyCount item;  // Reuses the memory of the item that it replaces.
  if (const auto found = std::ranges::find(keys_, key, &KeyCount::key); found != keys_.end()) {
    item = std::move(*found);
    keys_.erase(found);
  }
  if (!can_insert(key, count)) return;
  if (keys_.size() == kMaxSize) {
    item = std::move(keys_.back());
    keys_.pop_back();
  }
  item.key = key;
  item.count = count;
  const auto next = std::ranges::find_if(
      keys_, [&](const KeyCount& other) { return ranks_before(key, count, other); });
  keys_.insert(next, std::move(item));
}

void TopKeys::increment_key(std::string_view key, Tokens amount) {
  const auto found = std::ranges::find(keys_, key, &KeyCount::key);
  if (found != keys_.end()) return overwrite_key(key, found->count + amount);
  if (keys_.size() < kMaxSize || amount > keys_.back().count) return overwrite_key(key, amount);
  keys_.back().count -= amount;
}

void TopKeys::decay_counts() {
  for (KeyCount& key : keys_) key.count = key.count / 2;
  std::erase_if(keys_, [](const KeyCount& key) { return !key.count; });
}

std::vector<std::string> TopUsageCandidates::get_keys() const {
  std::vector<std::string> keys;
  for (const TopKeys* list : {&active_, &current_sweep_, &previous_sweep_}) {
    for (const TopKeys::KeyCount& item : list->get_keys()) keys.push_back(item.key);
  }
  std::ranges::sort(keys);
  keys.erase(std::ranges::unique(keys).begin(), keys.end());
  return keys;
}

bool requires_persistence(const Limit& limit) {
  if (get_traits(limit.kind).uses_permits) return true;
  if (!get_traits(limit.kind).has_refill_rate) return limit.period > kLeaseTtl;
  return limit.compute_refill_time(kFullRate, limit.to_scaled(limit.capacity)) > kLeaseTtl;
}

// A key has one count across all tiers, so one persistent tier makes the budget persistent.
bool requires_persistence(const Budget& budget) {
  const auto is_persistent = [&](std::string_view tier) {
    return requires_persistence(resolve_limit(budget, {}, "", tier));
  };
  return is_persistent("") ||
         std::ranges::any_of(budget.tiers, [&](auto& tier) { return is_persistent(tier.first); });
}

void BudgetState::record_reset(std::optional<std::string_view> key, Time now) {
  constexpr std::size_t kMaxKeyResets = 1024;
  if (key && key_reset_times.size() < kMaxKeyResets) {
    key_reset_times[std::string(*key)] = now;
    return;
  }
  all_reset_at = now;
  key_reset_times.clear();
}

bool BudgetState::was_reset_since(std::string_view key, Time time) const {
  const auto found = key_reset_times.find(key);
  return time < (found == key_reset_times.end() ? all_reset_at : found->second);
}

const BudgetState* Catalog::find(std::string_view name) const {
  const auto found = budgets_.find(name);
  return found == budgets_.end() ? nullptr : &found->second;
}

BudgetState* Catalog::find(std::string_view name) {
  const auto found = budgets_.find(name);
  return found == budgets_.end() ? nullptr : &found->second;
}

BudgetState* Catalog::find(BudgetId id) {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

BudgetState& Catalog::put(const BudgetRecord& record) {
  const Budget& budget = *record.revisions.back().budget;
  BudgetState& budget_state = budgets_[budget.name];
  if (budget_state.id != record.id) {
    by_id_.erase(budget_state.id);
    budget_state = BudgetState{.id = record.id, .overrides = std::move(budget_state.overrides)};
    budget_state.shard_seed = compute_shard_seed(budget.name);
    by_id_[budget_state.id] = &budget_state;
  }
  budget_state.revisions = record.revisions;
  budget_state.persistent = requires_persistence(budget);
  if (record.revisions.size() > 1) revised_budget_ids_.push_back(budget_state.id);
  return budget_state;
}

void Catalog::put(const OverrideDelta& delta) {
  BudgetState* budget_state = find(delta.budget);
  if (budget_state == nullptr) return;
  if (delta.limit_spec) {
    // Overrides mostly arrive in key order, so the hint is usually right.
    budget_state->overrides.insert_or_assign(budget_state->overrides.end(), delta.key,
                                             *delta.limit_spec);
  } else {
    budget_state->overrides.erase(delta.key);
  }
}

Catalog::BudgetMap::node_type Catalog::extract(const BudgetState& budget_state) {
  by_id_.erase(budget_state.id);
  return budgets_.extract(budget_state.get_budget().name);
}

void Catalog::set_state_lost(ShardSet shards, bool lost) {
  for (auto& [id, budget_state] : by_id_) {
    budget_state->state_lost_shards -= shards;
    if (lost && !budget_state->persistent) budget_state->state_lost_shards |= shards;
  }
}

void Catalog::decay_top_keys(Time now) {
  const bool should_decay = now >= next_decay_at_;
  if (should_decay || next_decay_at_ == kNever) next_decay_at_ = now + std::chrono::seconds(30);
  for (auto& [id, budget_state] : by_id_) {
    budget_state->top_usage.finish_sweep();
    if (should_decay) budget_state->top_denied.decay_counts();
  }
}

void Catalog::erase_revisions(Generation generation) {
  std::erase_if(revised_budget_ids_, [&](BudgetId id) {
    BudgetState* budget_state = find(id);
    if (budget_state == nullptr) return true;
    auto& revisions = budget_state->revisions;
    const auto later = std::ranges::upper_bound(revisions, generation, {}, &Revision::generation);
    if (later != revisions.begin()) revisions.erase(revisions.begin(), later - 1);
    return revisions.size() == 1;
  });
}

std::optional<Catalog::Cursor> Catalog::append_page(const Cursor& from,
                                                    std::vector<CatalogDelta>& deltas) const {
  std::size_t bytes = 0;
  const auto append_delta = [&](CatalogDelta delta) {
    bytes += estimate_frame_bytes(deltas.emplace_back(std::move(delta)));
  };
  for (auto position = budgets_.lower_bound(from.budget); position != budgets_.end(); ++position) {
    const auto& [name, budget_state] = *position;
    const bool resumed = name == from.budget && from.key.has_value();
    if (!resumed && bytes >= kTargetFrameBytes) return Cursor{name};
    if (!resumed) append_delta(make_budget_update(budget_state));
    auto next = budget_state.overrides.lower_bound(resumed ? *from.key : "");
    for (; next != budget_state.overrides.end(); ++next) {
      if (bytes >= kTargetFrameBytes) return Cursor{name, next->first};
      append_delta(OverrideDelta{name, next->first, next->second});
    }
  }
  return std::nullopt;
}

BudgetDelta make_budget_update(const BudgetState& budget_state) {
  return {budget_state.get_budget().name, budget_state.id, budget_state.get_generation(),
          budget_state.revisions.back().budget};
}

std::size_t estimate_frame_bytes(const CatalogDelta& delta) {
  constexpr std::size_t kLimitSpecBytes = 96;
  constexpr std::size_t kFieldBytes = 768;
  constexpr std::size_t kMaxEscapeBytes = 6;  // The longest JSON escape of one byte.
  if (const auto* override_delta = std::get_if<OverrideDelta>(&delta)) {
    return override_delta->budget.size() + override_delta->key.size() + kLimitSpecBytes;
  }
  const auto& budget = std::get<BudgetDelta>(delta).budget;
  if (!budget) return kFieldBytes;
  std::size_t text_bytes = budget->key_header.size();
  if (budget->envoy) {
    text_bytes += budget->envoy->domain.size();
    for (const auto& item : budget->envoy->descriptor) {
      text_bytes += kMaxEscapeBytes + item.key.size() + item.value.value_or("").size();
    }
  }
  return kFieldBytes + budget->tiers.size() * (kMaxNameBytes + kLimitSpecBytes) +
         text_bytes * kMaxEscapeBytes;
}

}  // namespace allot::coordinator
