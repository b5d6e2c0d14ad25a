#include "coordinator/store/etcd/catalog_log.h"

#include "coordinator/store/backup/backup_codec.h"

namespace allot::coordinator::etcd {
namespace {

// Every watch receives each entry, and garbage collection reads them all, so entries must be small.
constexpr std::size_t kMaxInlineBytes = 32 << 10;
constexpr std::size_t kChunkBytes = 256 << 10;

}  // namespace

CatalogLogEntry parse_log_entry(const KeyLayout& keys, const KeyValue& key_value) {
  return {decode_catalog_entry(key_value.value), parse_hex(key_value.key, keys.catalog.size()),
          key_value.mod_revision};
}

std::vector<CatalogLogEntry> read_log_entries(EtcdClient& client, CatalogLogIndex first_index,
                                              EtcdRevision revision) {
  const KeyLayout& keys = client.get_keys();
  std::vector<CatalogLogEntry> log;
  client.scan_range(
      {{keys.catalog + to_hex(first_index), make_prefix_range(keys.catalog).end_key}, revision},
      [&](const KeyValue& key_value) { log.push_back(parse_log_entry(keys, key_value)); });
  return log;
}

CatalogUpdate read_catalog_update(EtcdClient& client, const CatalogLogEntry& entry,
                                  EtcdRevision revision) {
  CatalogUpdate update{.log_index = entry.log_index};
  if (entry.chunk_count == 0) {
    merge_update_chunk(entry.inline_chunk, update);
    return update;
  }
  std::uint64_t chunk_count = 0;
  client.scan_range({make_prefix_range(client.get_keys().chunks + entry.blob_prefix), revision, 4},
                    [&](const KeyValue& key_value) {
                      merge_update_chunk(key_value.value, update);
                      ++chunk_count;
                    });
  if (chunk_count != entry.chunk_count) throw_corrupt_store("a chunk of the catalog is missing");
  return update;
}

CatalogEntry stage_chunks(const KeyLayout& keys, const CatalogUpdate& update,
                          MemberSessionId session_id, std::uint64_t blob_id,
                          std::function_ref<void(Txn)> write) {
  CatalogEntry entry;
  split_catalog_update(update, kChunkBytes, [&](const std::string& chunk, bool is_last) {
    entry.total_bytes += chunk.size();
    if (is_last && entry.total_bytes <= kMaxInlineBytes) {
      entry.inline_chunk = chunk;
      return;
    }
    entry.blob_prefix = to_hex(session_id) + '/' + to_hex(blob_id) + '/';
    write(Txn().put(keys.chunks + entry.blob_prefix + to_hex(entry.chunk_count++), chunk));
  });
  return entry;
}

Txn make_publish_txn(const KeyLayout& keys, CatalogLogIndex log_index, const CatalogEntry& entry) {
  Txn txn;
  if (entry.chunk_count > 0) txn.if_present(keys.chunks + entry.blob_prefix + to_hex(0));
  return txn.put(keys.catalog + to_hex(log_index), encode_catalog_entry(entry));
}

void CatalogReplayer::apply_update(CatalogUpdate update) {
  last_update_ = {.generation = update.generation,
                  .catalog_version = update.catalog_version,
                  .log_index = update.log_index};
  for (const std::string& name : update.deleted_budgets) {
    budgets_.erase(name);
    overrides_.erase(name);
  }
  for (BudgetRecord& record : update.budgets) {
    BudgetRecord& stored = budgets_[record.revisions.back().budget->name];
    stored = std::move(record);
  }
  for (OverrideDelta& delta : update.overrides) {
    auto& budget_overrides = overrides_[delta.budget];
    if (delta.limit_spec) {
      budget_overrides.insert_or_assign(budget_overrides.end(), std::move(delta.key),
                                        *delta.limit_spec);
    } else {
      budget_overrides.erase(delta.key);
    }
  }
}

CatalogUpdate CatalogReplayer::take_catalog() && {
  for (auto& [name, record] : budgets_) last_update_.budgets.push_back(std::move(record));
  for (const auto& [name, budget_overrides] : overrides_) {
    for (const auto& [key, limit_spec] : budget_overrides)
      last_update_.overrides.push_back({name, key, limit_spec});
  }
  return std::move(last_update_);
}

CatalogUpdate replay_catalog_log(EtcdClient& client, const std::vector<CatalogLogEntry>& log,
                                 CatalogLogIndex log_index, EtcdRevision revision) {
  const bool is_complete = !log.empty() && log.front().is_full_catalog &&
                           log.front().log_index <= log_index &&
                           log_index <= log.back().log_index &&
                           log.back().log_index - log.front().log_index == log.size() - 1;
  if (!is_complete) throw_corrupt_store("a catalog update is missing");
  CatalogReplayer replayer;
  for (const CatalogLogEntry& entry : log) {
    if (entry.log_index <= log_index)
      replayer.apply_update(read_catalog_update(client, entry, revision));
  }
  return std::move(replayer).take_catalog();
}

}  // namespace allot::coordinator::etcd
