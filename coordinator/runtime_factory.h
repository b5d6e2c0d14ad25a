#pragma once

#include "common/budget/budgets_file.h"
#include "coordinator/options.h"
#include "coordinator/runtime/coordinator_runtime.h"

namespace allot::coordinator {

// Opens the store that `options` names, after restoring it if --restore is set. Throws on failure.
std::unique_ptr<CoordinatorRuntime> create_runtime(net::Loop& loop, const Options& options,
                                                   const net::Address& bound_address,
                                                   StoreOrigin origin);
// Returns the store's location, for the log.
std::string format_store_name(const Options& options);

// Returns a request that atomically creates the missing budgets, and logs a warning for each stored
// one that differs from `file_path`. Planning it throws if the total would exceed kMaxBudgets.
std::unique_ptr<CatalogRequest> make_seed_request(std::vector<BudgetDefinition> definitions,
                                                  std::string file_path);

}  // namespace allot::coordinator
