#pragma once

#include <map>

#include "coordinator/store/etcd/etcd_client.h"
#include "coordinator/store/etcd/values.h"

// The catalog is stored as a log with one entry per CatalogLogIndex. The first entry is a full
// catalog, and the others are updates.
namespace allot::coordinator::etcd {

struct CatalogLogEntry : CatalogEntry {
  CatalogLogIndex log_index = 0;
  EtcdRevision mod_revision = 0;
};
CatalogLogEntry parse_log_entry(const KeyLayout& keys, const KeyValue& key_value);

// Both read at `revision`, or at the latest if it is 0, and may throw CompactedError.
std::vector<CatalogLogEntry> read_log_entries(EtcdClient& client, CatalogLogIndex first_index,
                                              EtcdRevision revision);
CatalogUpdate read_catalog_update(EtcdClient& client, const CatalogLogEntry& entry,
                                  EtcdRevision revision);

// Writes each chunk of `update` through `write`, unless it fits inline. `blob_id` must be unique
// within the session.
CatalogEntry stage_chunks(const KeyLayout& keys, const CatalogUpdate& update,
                          MemberSessionId session_id, std::uint64_t blob_id,
                          std::function_ref<void(Txn)> write);
// Returns a transaction that puts `entry` in the log unless its chunks were garbage-collected.
Txn make_publish_txn(const KeyLayout& keys, CatalogLogIndex log_index, const CatalogEntry& entry);

// Accumulates updates into a full catalog.
class CatalogReplayer {
 public:
  void apply_update(CatalogUpdate update);
  // Returns the result as one update of an empty catalog.
  CatalogUpdate take_catalog() &&;

 private:
  CatalogUpdate last_update_;
  std::map<std::string, BudgetRecord> budgets_;
  std::map<std::string, std::map<std::string, LimitSpec>> overrides_;
};

// Returns the full catalog at `log_index`. `log` must be all the entries at `revision`.
CatalogUpdate replay_catalog_log(EtcdClient& client, const std::vector<CatalogLogEntry>& log,
                                 CatalogLogIndex log_index, EtcdRevision revision);

}  // namespace allot::coordinator::etcd
