#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/wire/messages.h"

namespace allot::agent {

struct Options {
  // Random and not 0. It also seeds the hash tables and the jitter.
  Incarnation incarnation = 0;
  std::string name;
  std::string version;
  // Used until a coordinator sends its catalog.
  std::optional<std::vector<CatalogDelta>> catalog;
  std::uint32_t fleet_size = 1;
  // At construction. Used until a coordinator sends its wall time.
  WallTime wall_time;
  // The store that `catalog` came from.
  StoreBinding store;
  // Whether the driver saves the ledger's changes.
  bool persistent_ledger = false;
};

// An index into Agent::get_link_urls().
using LinkId = std::size_t;
// The link to the configured coordinator. It carries the catalog, and either a standalone
// coordinator's shards or the URLs of a cluster, each of which then gets a separate link.
inline constexpr LinkId kCatalogLink = 0;

}  // namespace allot::agent
