#pragma once

#include "common/process/random.h"
#include "coordinator/core/records.h"

namespace allot::coordinator {

// The source of a new store's budgets.
enum class StoreOrigin : std::uint8_t { kEmpty, kBudgetsFile };

inline StoreIdentity make_new_identity(StoreOrigin origin, WallTime wall_time) {
  // Even, and not 0.
  StoreIdentity identity{.id = (get_secure_random() | 1U) << 1};
  if (origin == StoreOrigin::kBudgetsFile) identity.bootstrapped_at = wall_time;
  return identity;
}

// For a store that release 0.2.0 created.
inline StoreIdentity make_migrated_identity() { return {.id = get_secure_random() | 1U}; }

// `backup_id` is 0 for a backup of release 0.2.0.
inline StoreIdentity make_restored_identity(StoreId backup_id, WallTime wall_time) {
  if (backup_id != 0) return {.id = backup_id};
  return {.id = make_migrated_identity().id, .restored_at = wall_time};
}

// Returns whether the catalog of the store `identity` may replace one that has `binding`, at an
// agent or at a coordinator that rejoins its cluster. It compares ages, so the wall clock of
// `binding`'s holder need not agree with `wall_time`.
inline bool may_replace_catalog(const StoreIdentity& identity, bool store_has_budgets,
                                const StoreBinding& binding, WallTime wall_time) {
  if (!binding.has_budgets || binding.store_id == identity.id) return true;
  const auto is_after_last_contact = [&](const std::optional<WallTime>& time) {
    return time && *time <= wall_time && wall_time - *time < binding.contact_age;
  };
  if (is_after_last_contact(identity.adopted_at)) return true;
  // This includes a store that --budgets has not yet written to.
  if (!store_has_budgets) return false;
  return binding.store_id == 0 || is_after_last_contact(identity.bootstrapped_at) ||
         (is_migrated_store(binding.store_id) && is_after_last_contact(identity.restored_at));
}

}  // namespace allot::coordinator
