#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// To add a target, declare it here and list it in fuzz_target.cpp.
namespace allot::fuzz {

using SeedCorpus = std::vector<std::string>;

struct FuzzTarget {
  std::string_view name;
  // Returns whether `input` was valid enough to be processed, as every seed must be. A bug aborts,
  // throws or triggers a sanitizer.
  bool (*run)(std::string_view input);
  SeedCorpus (*make_seeds)();
  // If set, it alternates with libFuzzer's own mutator.
  std::string (*mutate)(std::string_view input, unsigned seed) = nullptr;
};

extern const FuzzTarget kHttpTarget;
extern const FuzzTarget kRespTarget;
extern const FuzzTarget kGrpcTarget;
extern const FuzzTarget kEnvoyMessageTarget;
extern const FuzzTarget kBudgetJsonTarget;
extern const FuzzTarget kPeriodTarget;
extern const FuzzTarget kBudgetsFileTarget;
extern const FuzzTarget kAgentFrameTarget;
extern const FuzzTarget kCoordinatorFrameTarget;
extern const FuzzTarget kCatalogSnapshotTarget;
extern const FuzzTarget kLedgerTarget;
extern const FuzzTarget kBackupTarget;
extern const FuzzTarget kBackupBatchTarget;
extern const FuzzTarget kBucketLogTarget;
extern const FuzzTarget kEtcdValueTarget;
extern const FuzzTarget kEtcdResponseTarget;
extern const FuzzTarget kValueParserTarget;

std::span<const FuzzTarget* const> get_fuzz_targets();

// Throws std::logic_error with `description` unless `condition` is true.
void require_true(bool condition, std::string_view description);

// Budgets of every kind and enforcement, as a budgets file.
extern const std::string_view kSampleBudgets;

}  // namespace allot::fuzz
