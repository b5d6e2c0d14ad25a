#pragma once

#include <array>

#include "tests/sim/limit_history_builder.h"

namespace allot::sim {

// One budget of a chaos run: its definition, its limit history and its admitted checks.
class BudgetUnderTest {
 public:
  // Of a per-key budget. The first uses no tier, the second the tier, and the third either.
  static constexpr std::size_t kKeyCount = 3;
  static constexpr std::string_view kTier = "pro";

  struct AdmissionRecord {
    check::Admission admission;
    std::size_t key_index = 0;
    bool degraded = false;
    std::uint64_t process_id = 0;  // Identifies the agent and its incarnation.
    Epoch shard_epoch = 0;
  };

  BudgetUnderTest(std::string name, Simulation& simulation);

  [[nodiscard]] const Budget& get_budget() const { return budget_; }
  [[nodiscard]] std::size_t get_key_count() const { return budget_.per_key ? kKeyCount : 1; }
  [[nodiscard]] std::string_view get_key(std::size_t index) const;
  // Changes with the owner of the shard of `key`. 0 without a cluster.
  [[nodiscard]] Epoch get_shard_epoch(std::size_t key) const;
  [[nodiscard]] std::string describe_budget() const;

  // Of the first key.
  [[nodiscard]] SimCoordinator& get_owner() const {
    return simulation_.get_owner(budget_.name, get_key(0));
  }
  [[nodiscard]] coordinator::Usage get_usage() const {
    return get_owner().get_usage(budget_.name, get_key(0));
  }

  // Each returns the fault's name, or an empty string if it does not apply.
  std::string change_limit();
  std::string change_override();
  std::string reset_usage();

  std::vector<AdmissionRecord> records;
  // `restart_count` is the total over all agents.
  void verify_guarantees(std::uint64_t restart_count, std::vector<std::string>& violations) const;

 private:
  [[nodiscard]] Budget get_effective_budget(std::size_t key) const;
  void submit_operation(coordinator::CatalogOperation operation,
                        std::function<void(bool)> done = {});
  void propose_limit_change(coordinator::CatalogOperation operation);
  [[nodiscard]] check::LimitHistory build_history_with_resets(std::size_t key) const;
  [[nodiscard]] bool is_guaranteed(const AdmissionRecord& record, std::size_t key) const;
  [[nodiscard]] double compute_cluster_window_excess(std::size_t key) const;
  [[nodiscard]] double compute_local_excess(std::size_t key) const;
  [[nodiscard]] double compute_fallback_excess(std::size_t key, std::uint64_t restart_count) const;

  Simulation& simulation_;
  SimCoordinator* coordinator_ = nullptr;
  Budget budget_;
  // The possible overrides of the first key: several while an update's outcome is unknown.
  std::vector<std::optional<LimitSpec>> possible_overrides_{std::nullopt};
  std::vector<Budget> budget_revisions_;
  std::array<check::LimitHistory, kKeyCount> histories_;
  std::array<std::vector<check::LimitInterval>, kKeyCount> resets_;
  double total_added_tokens_ = 0;
};

}  // namespace allot::sim
