#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/wire/messages.h"

namespace allot::agent::runtime {

// The catalog and fleet size that an agent uses when it starts during an outage.
struct CatalogSnapshot {
  std::vector<CatalogDelta> catalog;  // A budget comes before its overrides.
  std::uint32_t fleet_size = 1;
};

// Encodes lines of text with a format version and a checksum. Budgets use their public JSON, so the
// format is independent of the link protocol.
std::string encode_catalog_snapshot(const CatalogSnapshot& snapshot);
// Throws a std::exception if `text` is invalid.
CatalogSnapshot decode_catalog_snapshot(std::string_view text);

// Identifies the store that the snapshot came from. It changes with every frame, so it has a
// separate file.
struct StoreContact {
  StoreId store_id = 0;
  WallTime time;  // When the store's last frame arrived, on the agent's wall clock.
  bool operator==(const StoreContact&) const = default;
};

// Encodes the same line format at a fixed length, so that it can be overwritten in place.
std::string encode_store_contact(const StoreContact& contact);
// Throws a std::exception if `text` is invalid.
StoreContact decode_store_contact(std::string_view text);

// Throws if `budgets_file` is unreadable or invalid.
CatalogSnapshot load_bootstrap_catalog(const std::string& budgets_file, std::uint32_t fleet_size);

}  // namespace allot::agent::runtime
