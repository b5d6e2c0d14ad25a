#include "agent/core/catalog.h"

namespace allot::agent {
namespace {

const std::shared_ptr<BudgetState> kNoBudgetState;

void record_budget_change(BudgetState& budget_state, Time now) {
  ++budget_state.version;
  budget_state.changed_at = now;
}

bool can_reuse_buckets(const BudgetState& budget_state, const BudgetDelta& delta) {
  return (budget_state.id == delta.id || budget_state.id == 0) &&
         budget_state.budget->kind == delta.budget->kind &&
         budget_state.budget->per_key == delta.budget->per_key;
}

}  // namespace

const std::shared_ptr<BudgetState>& Catalog::find(std::string_view name) const {
  const auto found = budgets_.find(name);
  return found == budgets_.end() ? kNoBudgetState : found->second;
}

const std::shared_ptr<BudgetState>& Catalog::find(BudgetId id) const {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? kNoBudgetState : found->second;
}

std::vector<CatalogDelta> Catalog::to_deltas() const {
  std::vector<CatalogDelta> deltas;
  for (const auto& [name, budget_state] : budgets_) {
    deltas.emplace_back(BudgetDelta{budget_state->name, budget_state->id, budget_state->generation,
                                    budget_state->budget});
    for (const auto& [key, limit_spec] : budget_state->overrides) {
      deltas.emplace_back(OverrideDelta{budget_state->name, key, limit_spec});
    }
  }
  return deltas;
}

void Catalog::apply_delta(const CatalogDelta& delta, Time now) {
  ++version_;
  if (const auto* budget_delta = std::get_if<BudgetDelta>(&delta)) {
    if (budget_delta->budget) {
      put_budget(*budget_delta, now);
    } else {
      erase(budget_delta->name);
    }
    return;
  }
  const auto& override_delta = std::get<OverrideDelta>(delta);
  const std::shared_ptr<BudgetState>& budget_state = find(override_delta.budget);
  if (!budget_state) return;
  if (override_delta.limit_spec) {
    // Overrides usually arrive sorted by key, so end() is a good hint.
    budget_state->overrides.insert_or_assign(budget_state->overrides.end(), override_delta.key,
                                             *override_delta.limit_spec);
  } else {
    budget_state->overrides.erase(override_delta.key);
  }
  record_budget_change(*budget_state, now);
}

BudgetState& Catalog::put_budget(const BudgetDelta& delta, Time now) {
  std::shared_ptr<BudgetState> budget_state = find(delta.name);
  if (!budget_state || !can_reuse_buckets(*budget_state, delta)) {
    Overrides overrides = budget_state ? std::move(budget_state->overrides) : Overrides();
    erase(delta.name);
    budget_state = std::make_shared<BudgetState>();
    budget_state->name = delta.name;
    budget_state->overrides = std::move(overrides);
    budget_state->shard_seed = compute_shard_seed(delta.name);
    budget_state->hash_seed = hash_bytes(delta.name, seed_);
    budgets_.emplace(budget_state->name, budget_state);
  }
  budget_state->id = delta.id;
  budget_state->generation = delta.generation;
  budget_state->budget = delta.budget;
  for (const auto& [tier, limit_spec] : delta.budget->tiers) budget_state->tiers.intern_name(tier);
  if (delta.id != 0) by_id_[delta.id] = budget_state;
  record_budget_change(*budget_state, now);
  return *budget_state;
}

void Catalog::erase(std::string_view name) {
  const std::shared_ptr<BudgetState> budget_state = find(name);
  if (!budget_state) return;
  budget_state->deleted = true;
  if (find(budget_state->id) == budget_state) by_id_.erase(budget_state->id);
  budgets_.erase(budget_state->name);
}

void Catalog::replace(Catalog&& other, Time now) {
  ++version_;
  std::vector<std::string> deleted_names;
  for (const auto& [name, budget_state] : budgets_) {
    if (!other.find(name)) deleted_names.emplace_back(name);
  }
  for (const std::string& name : deleted_names) erase(name);
  for (const auto& [name, other_state] : other.budgets_) {
    put_budget({other_state->name, other_state->id, other_state->generation, other_state->budget},
               now)
        .overrides = std::move(other_state->overrides);
  }
}

}  // namespace allot::agent
