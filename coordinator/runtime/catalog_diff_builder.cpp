#include "coordinator/runtime/catalog_diff_builder.h"

#include <format>
#include <set>

namespace allot::coordinator {
namespace {

const LimitSpec* find_override(const Overrides& overrides, std::string_view key) {
  const auto found = overrides.find(absl::string_view(key.data(), key.size()));
  return found == overrides.end() ? nullptr : &found->second;
}

// The limit of one bucket, with the precedence of resolve_limit(). It points into its arguments.
class BucketLimit {
 public:
  struct Refill {
    double tokens_per_second = 0;
    Tokens burst;
  };

  // `key_override` is null if the bucket's key has no override.
  BucketLimit(const Budget& budget, const LimitSpec* key_override, std::string_view tier)
      : budget_(budget), tier_(tier), is_override_(budget.per_key && key_override != nullptr) {
    if (is_override_) {
      spec_ = key_override;
    } else if (const auto found = budget.tiers.find(tier); found != budget.tiers.end()) {
      spec_ = &found->second;
    }
  }

  [[nodiscard]] const Period& get_period() const {
    return spec_ != nullptr && spec_->period ? *spec_->period : budget_.period;
  }

  [[nodiscard]] std::string describe_period() const {
    const std::string& text = get_period().text;
    if (spec_ == nullptr) return text;
    return is_override_ ? text + " (override)" : std::format("{} (tier {})", text, tier_);
  }

  // Whether the period, or the time to refill the burst, is at least kMinProtectedPeriod.
  [[nodiscard]] bool is_protected() const {
    // An override keeps its period when its budget becomes a concurrency limit, which has none.
    if (budget_.kind == Kind::kConcurrency) return false;
    if (get_period().length >= kMinProtectedPeriod) return true;
    const auto refill = get_refill();
    return refill && refill->burst > Tokens() &&
           refill->burst.to_double() >= refill->tokens_per_second * to_seconds(kMinProtectedPeriod);
  }

  // Returns nullopt unless the budget is a token bucket. As in resolve_limit(), an unlimited key
  // has the budget's default limit and burst.
  [[nodiscard]] std::optional<Refill> get_refill() const {
    if (budget_.kind != Kind::kTokenBucket) return std::nullopt;
    const bool uses_spec = spec_ != nullptr && !spec_->unlimited;
    const Tokens limit = uses_spec ? spec_->limit : budget_.limit;
    return Refill{limit.to_double() / to_seconds(get_period().length),
                  uses_spec ? spec_->burst.value_or(limit) : budget_.burst};
  }

 private:
  const Budget& budget_;
  std::string_view tier_;
  bool is_override_;
  const LimitSpec* spec_ = nullptr;  // Null if the budget's default limit applies.
};

bool shortens_period(const BucketLimit& before, const BucketLimit& after) {
  const auto length = before.get_period().length;
  return length >= kMinProtectedPeriod && after.get_period().length < length;
}

// A burst of 0 only blocks a key, so raising its limit again is not a speedup.
bool exceeds_max_speedup(const BucketLimit& limit_before, const BucketLimit& limit_after) {
  const auto before = limit_before.get_refill();
  const auto after = limit_after.get_refill();
  constexpr double kRoundingMargin = 1 + 1e-9;
  return before && after && before->burst > Tokens() &&
         after->tokens_per_second > before->tokens_per_second * kMaxRefillSpeedup * kRoundingMargin;
}

// Whether `predicate` holds for the empty tier, or for one that either version of the budget has.
bool matches_any_tier(const BudgetDiff& diff, auto predicate) {
  const auto matches = [&](const auto& tier) { return predicate(tier.first); };
  return predicate("") || std::ranges::any_of(diff.before->tiers, matches) ||
         (diff.after != nullptr && std::ranges::any_of(diff.after->tiers, matches));
}

bool expires_usage_early(const BudgetDiff& diff, const LimitSpec* override_before,
                         const LimitSpec* override_after) {
  return matches_any_tier(diff, [&](std::string_view tier) {
    const BucketLimit before(*diff.before, override_before, tier);
    const BucketLimit after(*diff.after, override_after, tier);
    return shortens_period(before, after) ||
           (before.is_protected() && exceeds_max_speedup(before, after));
  });
}

// Agents count a local budget and the coordinator counts any other, and no count moves between
// them.
bool changes_locality(const Budget& before, const Budget& after) {
  return (before.enforcement == Enforcement::kLocal) != (after.enforcement == Enforcement::kLocal);
}

// Considers only the fields of the budget, not the changes to its overrides.
bool may_discard_usage(const BudgetDiff& diff, const BudgetState& budget_state) {
  const Budget& before = *diff.before;
  if (diff.after != nullptr && !changes_locality(before, *diff.after)) {
    // An override that inherits the period may be protected although its budget is not.
    const bool speeds_up_overrides =
        !budget_state.overrides.empty() &&
        before.period.length > diff.after->period.length * kMaxRefillSpeedup;
    return speeds_up_overrides || expires_usage_early(diff, nullptr, nullptr);
  }
  return !budget_state.overrides.empty() || matches_any_tier(diff, [&](std::string_view tier) {
    return BucketLimit(before, nullptr, tier).is_protected();
  });
}

LimitSpec copy_with_source(LimitSpec limit_spec, OverrideSource source) {
  limit_spec.source = source;
  return limit_spec;
}

}  // namespace

bool CatalogDiffBuilder::advance(const Catalog& catalog) {
  constexpr int kMaxWorkPerCall = 2048;
  if (finished_) return true;
  if (definition_index_ == 0 && !next_defined_) reserve_overrides(catalog);
  for (int remaining_work = kMaxWorkPerCall; definition_index_ < definitions_.size();
       --remaining_work) {
    if (remaining_work <= 0) return false;
    const BudgetDefinition& definition = definitions_[definition_index_];
    const BudgetState* budget_state = catalog.find(definition.budget.name);
    if (!next_defined_) begin_definition(definition, budget_state);
    if (!compare_overrides(budget_state, remaining_work) ||
        !prune_overrides(budget_state, remaining_work))
      return false;
    if (diffs_.back().empty()) diffs_.pop_back();
    next_defined_.reset();
    ++definition_index_;
  }
  if (prune_) prune_budgets(catalog);
  finished_ = true;
  return true;
}

// Reallocation would move all updates in one step. Unused capacity is never paged in.
void CatalogDiffBuilder::reserve_overrides(const Catalog& catalog) {
  std::size_t max_count = 0;
  for (const BudgetDefinition& definition : definitions_) max_count += definition.overrides.size();
  if (prune_) {
    for (const auto& [name, budget_state] : catalog.get_budgets())
      max_count += budget_state.overrides.size();
  }
  override_updates_.reserve(max_count);
}

void CatalogDiffBuilder::begin_definition(const BudgetDefinition& definition,
                                          const BudgetState* budget_state) {
  BudgetDiff& diff = diffs_.emplace_back(BudgetDiff{
      .name = definition.budget.name,
      .after = &definition.budget,
      .after_overrides = &definition.overrides,
  });
  next_defined_ = definition.overrides.begin();
  next_stored_key_.clear();
  if (budget_state == nullptr) return;
  diff.before = budget_state->revisions.back().budget;
  diff.may_discard_usage = may_discard_usage(diff, *budget_state);
}

bool CatalogDiffBuilder::compare_overrides(const BudgetState* budget_state, int& remaining_work) {
  Overrides::const_iterator& next = next_defined_.value();
  const auto end = diffs_.back().after_overrides->end();
  for (; next != end && remaining_work > 0; ++next, --remaining_work)
    compare_override(*next, budget_state);
  return next == end;
}

// An override from the API keeps its source, even if a file changes its limit. One of unknown
// source may be from the API too, so a file that repeats it, as an export does, adopts it only with
// `prune_`.
void CatalogDiffBuilder::compare_override(const Overrides::value_type& defined,
                                          const BudgetState* budget_state) {
  const std::string& key = defined.first;
  const LimitSpec* before =
      budget_state == nullptr ? nullptr : find_override(budget_state->overrides, key);
  const bool is_from_api = before != nullptr && before->source == OverrideSource::kApi;
  const LimitSpec after =
      copy_with_source(defined.second, is_from_api ? OverrideSource::kApi : OverrideSource::kFile);
  if (before == nullptr || copy_with_source(*before, after.source) != after)
    return record_override(key, before, &after);
  if (!prune_ || before->source != OverrideSource::kUnknown) return;
  override_updates_.push_back({diffs_.back().name, key, after});
  ++adopted_count_;
}

// Resumes by key, because a cluster member may reload an equal catalog between calls.
bool CatalogDiffBuilder::prune_overrides(const BudgetState* budget_state, int& remaining_work) {
  if (!prune_ || budget_state == nullptr) return true;
  const Overrides& defined = *diffs_.back().after_overrides;
  auto next = budget_state->overrides.lower_bound(next_stored_key_);
  for (; next != budget_state->overrides.end() && remaining_work > 0; ++next, --remaining_work) {
    if (next->second.source == OverrideSource::kFile && !defined.contains(next->first))
      record_override(next->first, &next->second, nullptr);
  }
  if (next == budget_state->overrides.end()) return true;
  next_stored_key_ = next->first;
  return false;
}

void CatalogDiffBuilder::record_override(const std::string& key, const LimitSpec* before,
                                         const LimitSpec* after) {
  BudgetDiff& diff = diffs_.back();
  if (diff.listed_override_indexes.size() < BudgetDiff::kMaxListedOverrides)
    diff.listed_override_indexes.push_back(override_updates_.size());
  override_updates_.push_back(
      {diff.name, key, after != nullptr ? std::optional(*after) : std::nullopt});
  ++(after != nullptr ? diff.put_override_count : diff.deleted_override_count);
  if (before == nullptr) ++diff.new_override_count;
  if (diff.before && !diff.may_discard_usage)
    diff.may_discard_usage = expires_usage_early(diff, before, after);
}

void CatalogDiffBuilder::prune_budgets(const Catalog& catalog) {
  std::set<std::string_view> defined_names;
  for (const BudgetDefinition& definition : definitions_)
    defined_names.insert(definition.budget.name);
  for (const auto& [name, budget_state] : catalog.get_budgets()) {
    if (defined_names.contains(name)) continue;
    BudgetDiff& diff = diffs_.emplace_back(name, budget_state.revisions.back().budget);
    diff.may_discard_usage = may_discard_usage(diff, budget_state);
  }
}

std::optional<std::string> CatalogDiffBuilder::describe_discard(const BudgetDiff& diff,
                                                                const BudgetState& budget_state,
                                                                std::string_view key,
                                                                std::string_view tier) const {
  const Budget& before = budget_state.get_budget();
  const LimitSpec* override_before = find_override(budget_state.overrides, key);
  const BucketLimit limit_before(before, override_before, tier);
  if (!limit_before.is_protected()) return std::nullopt;
  if (diff.after == nullptr) return "deleting the budget " + before.name;
  const Budget& after = *diff.after;
  if (changes_locality(before, after)) {
    return std::format("changing the enforcement of {} {} local", before.name,
                       after.enforcement == Enforcement::kLocal ? "to" : "from");
  }
  const LimitSpec* override_after = find_override(*diff.after_overrides, key);
  if (override_after == nullptr && override_before != nullptr &&
      (!prune_ || override_before->source != OverrideSource::kFile)) {
    override_after = override_before;
  }
  const BucketLimit limit_after(after, override_after, tier);
  if (shortens_period(limit_before, limit_after)) {
    return std::format("shortening the period of {} from {} to {}", before.name,
                       limit_before.describe_period(), limit_after.describe_period());
  }
  if (!exceeds_max_speedup(limit_before, limit_after)) return std::nullopt;
  return std::format("refilling {} over {} times faster", before.name, kMaxRefillSpeedup);
}

std::vector<CatalogOperation> CatalogDiffBuilder::take_operations() {
  std::vector<CatalogOperation> operations;
  for (const BudgetDiff& diff : diffs_) {
    if (diff.after == nullptr) {
      operations.emplace_back(DeleteBudget{diff.name});
    } else if (!diff.is_budget_unchanged()) {
      operations.emplace_back(PutBudget{*diff.after});
    }
  }
  if (!override_updates_.empty()) operations.emplace_back(std::move(override_updates_));
  return operations;
}

}  // namespace allot::coordinator
