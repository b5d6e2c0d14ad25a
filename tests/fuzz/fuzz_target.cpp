#include "tests/fuzz/fuzz_target.h"

#include <array>
#include <stdexcept>

namespace allot::fuzz {

std::span<const FuzzTarget* const> get_fuzz_targets() {
  static constexpr std::array kTargets{&kHttpTarget,
                                       &kRespTarget,
                                       &kGrpcTarget,
                                       &kEnvoyMessageTarget,
                                       &kBudgetJsonTarget,
                                       &kPeriodTarget,
                                       &kBudgetsFileTarget,
                                       &kAgentFrameTarget,
                                       &kCoordinatorFrameTarget,
                                       &kCatalogSnapshotTarget,
                                       &kLedgerTarget,
                                       &kBackupTarget,
                                       &kBackupBatchTarget,
                                       &kBucketLogTarget,
                                       &kEtcdValueTarget,
                                       &kEtcdResponseTarget,
                                       &kValueParserTarget};
  return kTargets;
}

void require_true(bool condition, std::string_view description) {
  if (!condition) throw std::logic_error("property violated: " + std::string(description));
}

const std::string_view kSampleBudgets = R"(budgets:
  api:
    limit: 1000
    burst: 2000
    per_key: true
    max_keys: 100
    tiers: {pro: {limit: 5000, per: 2.5s}}
    overrides: {vip: {unlimited: true}, slow: {limit: 1, per: 366d}}
    envoy: {domain: edge, descriptor: [{key: plan, value: free}, {key: user}]}
  huge: {limit: 1e15, per: 1ms}
  once: {limit: 0, burst: 10, on_outage: deny}
  month: {kind: fixed_window, limit: 500, per: month, time_zone: Europe/Berlin}
  window: {kind: sliding_window, limit: 300, per: 5m, shadow: true}
  log: {kind: sliding_log, limit: 20, per: min}
  jobs: {kind: concurrency, limit: 4}
  exact: {limit: 50, per: 1h, enforcement: exact, on_outage: allow}
  local: {limit: 9, per_key: true, max_keys: 100, enforcement: local, key_from: "header:X-Key"}
)";

}  // namespace allot::fuzz
