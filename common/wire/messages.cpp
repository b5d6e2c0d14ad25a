#include "common/wire/messages.h"

#include <format>

namespace allot {

std::string format_store_mismatch(StoreId agent_store_id, StoreId coordinator_store_id) {
  if (agent_store_id == 0) {
    return std::format(
        "the agent's budgets are from its --budgets file or from a store with no id, and the "
        "coordinator's store {:016x} has no budgets, so on_outage decides its checks; create a "
        "budget there, start the coordinator on another store, or run `allotctl adopt` to move its "
        "agents to this store",
        coordinator_store_id);
  }
  const auto format_store = [](StoreId id) {
    return id == 0 ? std::string("a store with no id") : std::format("store {:016x}", id);
  };
  return std::format(
      "the agent's budgets are from {}, and the coordinator has {}, so on_outage decides its "
      "checks; start the coordinator on the agent's store, restore a backup of that, or {}run "
      "`allotctl adopt` to move its agents to this store",
      format_store(agent_store_id), format_store(coordinator_store_id),
      coordinator_store_id == 0 ? "upgrade it and " : "");
}

}  // namespace allot
