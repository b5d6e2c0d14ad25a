#include "coordinator/runtime_factory.h"

#include <spdlog/spdlog.h>

#include <format>
#include <thread>

#include "common/process/clock.h"
#include "coordinator/runtime/catalog_diff_builder.h"
#include "coordinator/runtime/cluster_runtime.h"
#include "coordinator/runtime/standalone_runtime.h"
#include "coordinator/store/sqlite/sqlite_store.h"

namespace allot::coordinator {
namespace {

// A backup lists no agents, so takeover cannot wait for those that hold the old coordinator's
// leases. The delay comes before the store is committed, so that a restart cannot skip it.
void restore_from_backup(const Options& options) {
  const Time leases_expire_at = now() + add_drift_margin(kLeaseTtl);
  const Store::BatchSource backup = open_backup(options.backup_file);
  const Store::BatchSource source = [&](const auto& visit) {
    backup(visit);
    if (now() < leases_expire_at)
      spdlog::info("waiting for the old coordinator's leases to expire");
    std::this_thread::sleep_for(leases_expire_at - now());
  };
  options.etcd.urls.empty()
      ? restore_sqlite_store(options.data_directory, BootInfo::read_current(), source)
      : restore_etcd_store(options.etcd, source);
  spdlog::info("restored {} into {}", options.backup_file, format_store_name(options));
}

void log_seed_mismatch(const BudgetDiff& diff, const std::string& file_path) {
  if (!diff.is_budget_unchanged()) {
    spdlog::warn("budget {} differs from {}; keeping the stored {}", diff.name, file_path,
                 to_json(*diff.before));
  }
  if (diff.put_override_count == 0) return;
  spdlog::warn("budget {} differs from {} in {} overrides; keeping the stored ones", diff.name,
               file_path, diff.put_override_count);
}

// Removes the operations on budgets that exist in `catalog`.
std::vector<CatalogOperation> filter_creations(std::vector<CatalogOperation> operations,
                                               const Catalog& catalog) {
  const auto exists = [&](const std::string& name) { return catalog.find(name) != nullptr; };
  std::erase_if(operations, [&](CatalogOperation& operation) {
    auto* overrides = std::get_if<OverrideUpdates>(&operation);
    if (overrides == nullptr) return exists(std::get<PutBudget>(operation).budget.name);
    std::erase_if(*overrides, [&](const OverrideDelta& delta) { return exists(delta.budget); });
    return overrides->empty();
  });
  return operations;
}

class SeedRequest final : public CatalogRequest {
 public:
  SeedRequest(std::vector<BudgetDefinition> definitions, std::string file_path)
      : definitions_(std::move(definitions)), file_path_(std::move(file_path)) {}

  std::vector<CatalogOperation> plan_operations(const Catalog& catalog) override {
    CatalogDiffBuilder diff_builder(definitions_);
    while (!diff_builder.advance(catalog)) {
    }
    created_count_ = 0;
    for (const BudgetDiff& diff : diff_builder.get_diffs()) {
      if (diff.before) log_seed_mismatch(diff, file_path_);
      created_count_ += diff.before ? 0 : 1;
    }
    std::vector<CatalogOperation> operations =
        filter_creations(diff_builder.take_operations(), catalog);
    if (catalog.get_budgets().size() + created_count_ > kMaxBudgets) {
      throw InvalidInput(
          std::format("{}: there would be more than {} budgets", file_path_, kMaxBudgets));
    }
    if (operations.empty()) handle_commit(catalog);
    return operations;
  }

  void handle_commit(const Catalog& /*catalog*/) override {
    spdlog::info("created {} of the {} budgets in {}", created_count_, definitions_.size(),
                 file_path_);
  }
  void handle_failure(const Failure& failure) override {
    throw std::runtime_error(file_path_ + ": " + failure.error_message);
  }

 private:
  std::vector<BudgetDefinition> definitions_;
  std::string file_path_;
  std::size_t created_count_ = 0;
};

}  // namespace

std::string format_store_name(const Options& options) {
  return options.etcd.urls.empty() ? options.data_directory : "etcd under " + options.etcd.prefix;
}

std::unique_ptr<CoordinatorRuntime> create_runtime(net::Loop& loop, const Options& options,
                                                   const net::Address& bound_address,
                                                   StoreOrigin origin) {
  if (!options.backup_file.empty()) restore_from_backup(options);
  if (options.etcd.urls.empty())
    return std::make_unique<StandaloneRuntime>(
        loop, open_sqlite_store(options.data_directory, BootInfo::read_current(), origin));
  return std::make_unique<ClusterRuntime>(
      loop, [etcd = options.etcd, url = get_advertised_url(options, bound_address),
             origin](const std::optional<StoreBinding>& binding) mutable {
        etcd.may_create = !binding;
        return open_etcd_store(etcd, url, origin, binding.value_or(StoreBinding()));
      });
}

std::unique_ptr<CatalogRequest> make_seed_request(std::vector<BudgetDefinition> definitions,
                                                  std::string file_path) {
  return std::make_unique<SeedRequest>(std::move(definitions), std::move(file_path));
}

}  // namespace allot::coordinator
