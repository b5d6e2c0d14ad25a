#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "agent/core/check.h"
#include "agent/frontend/envoy/descriptor_trie.h"

namespace allot::agent::envoy {

// The checks of one ShouldRateLimit call, and their decisions so far. Peeks run first, so that
// nothing is spent if one is denied. It owns its strings, and is reusable.
class CheckPlan {
 public:
  enum class Action : std::uint8_t { kPeek, kSpend, kRefund, kSkip };

  // One budget that one descriptor matched.
  struct Match {
    int descriptor_index = 0;
    Action action = Action::kSpend;
    std::string budget;
    Kind kind = Kind::kTokenBucket;
    std::string key;
    Tokens cost;
    // `cost` is recorded even if the call is denied, because Envoy may be reporting it afterwards.
    bool charge_denied = false;
    std::optional<ItemDecision> decision;  // Its name is a view of `budget`.

    [[nodiscard]] CheckItem to_check_item() const {
      return {.budget = budget, .key = key, .cost = cost, .records_debt = charge_denied};
    }
  };

  enum class PlanError : std::uint8_t {
    kNone,
    kTooManyMatches,     // The plan denies the call without a check.
    kConcurrencyBudget,  // The last match is that budget. The plan must not be executed.
  };

  PlanError build(const pb::Request& request, const DescriptorTrie& trie);

  // Returns a view of this plan, or nullopt once the call is decided.
  std::optional<Check> get_next_check();
  // Records the decision of that check, which must have no error.
  void record_decision(const Decision& decision);
  // Skips the matches of `budget`. Returns false if there are none.
  bool skip_budget(std::string_view budget);

  // Returns true if any match has `charge_denied`.
  [[nodiscard]] bool has_charges() const;
  // After the last check, calls `charge` for each `charge_denied` cost that was not spent. If it
  // returns true, that cost is included in the decisions for its bucket.
  void record_denied_costs(std::function_ref<bool(const CheckItem&)> charge);

  [[nodiscard]] bool is_allowed() const { return allowed_; }
  [[nodiscard]] int get_descriptor_count() const { return descriptor_count_; }
  // Ordered by `descriptor_index`.
  [[nodiscard]] std::span<const Match> get_matches() const {
    return {matches_.data(), match_count_};
  }

 private:
  std::span<Match> get_mutable_matches() { return {matches_.data(), match_count_}; }
  void add_match(const pb::Request& request, int descriptor_index, const Budget& budget);
  void advance_stage();

  std::array<Match, kMaxCheckItems> matches_;
  std::size_t match_count_ = 0;
  int descriptor_count_ = 0;
  Action stage_ = Action::kPeek;
  bool allowed_ = true;
  std::inplace_vector<CheckItem, kMaxCheckItems> items_;
};

// Overwrites `response` with the result of `plan`, which must have no check left.
void write_response(const CheckPlan& plan, pb::Response& response);

}  // namespace allot::agent::envoy
