#include "coordinator/store/etcd/backup_page_reader.h"

#include "common/process/clock.h"
#include "coordinator/store/backup/backup_codec.h"
#include "coordinator/store/etcd/catalog_log.h"
#include "coordinator/store/etcd/cluster_state_cache.h"

namespace allot::coordinator::etcd {
namespace {

// The next chunk of the catalog log. It is encoded in Store::Position::key.
struct PageCursor {
  EtcdRevision revision = 0;
  Duration clock_offset{};
  CatalogLogIndex last_log_index = 0;
  CatalogLogIndex log_index = 0;
  std::uint64_t chunk_index = 0;

  static PageCursor parse_key(const std::string& key) {
    const auto parse_field = [&](std::size_t index) { return parse_hex(key, index * kHexDigits); };
    return {static_cast<EtcdRevision>(parse_field(0)), Duration(parse_field(1)), parse_field(2),
            parse_field(3), parse_field(4)};
  }
  [[nodiscard]] std::string to_key() const {
    return to_hex(revision) + to_hex(clock_offset.count()) + to_hex(last_log_index) +
           to_hex(log_index) + to_hex(chunk_index);
  }
};

// Returns an upper bound on how far the clock of `reader` is ahead of `shard`'s.
Duration compute_clock_offset(const BackupPageReader& reader, const ClusterState& state,
                              std::uint32_t shard) {
  const ShardClock clock = get_shard_clock(state, shard);
  if (clock.session_id == reader.session_id) return -clock.offset;
  return now() + reader.clock_offset - clock.min_time;
}

PageCursor read_initial_cursor(const BackupPageReader& reader) {
  const ClusterStateCache cache(reader.client);
  const ClusterState state = cache.build_state();
  const KeyLayout& keys = reader.client.get_keys();
  const EtcdResponse first_entry =
      reader.client.read_range({make_prefix_range(keys.catalog), cache.get_revision(), 1});
  if (first_entry.key_values.empty()) throw_corrupt_store("the catalog is missing");
  return {cache.get_revision(), compute_clock_offset(reader, state, 0),
          get_min_prepared_index(state),
          parse_log_entry(keys, first_entry.key_values[0]).log_index};
}

// Returns the value that `key` had at `revision`.
std::string read_at_revision(EtcdClient& client, const std::string& key, EtcdRevision revision) {
  EtcdResponse response;
  try {
    response = client.read_range({{key}, revision});
  } catch (const CompactedError&) {
    response = client.read_range({{key}});
  }
  if (response.key_values.empty() || response.key_values[0].mod_revision > revision) {
    throw std::runtime_error("the catalog was rewritten during the backup; try again");
  }
  return std::move(response.key_values[0].value);
}

}  // namespace

WriteBatch BackupPageReader::read_bucket_page(Store::Position& position) const {
  WriteBatch page;
  std::vector<std::uint32_t> shards;  // Parallel to `page.bucket_records`.
  auto shard = static_cast<std::uint32_t>(position.partition);
  for (std::size_t count = 0; shard < kShardCount && count < Store::kTargetPageItems; ++shard) {
    bucket_log.read_shard(client, shard, [&](const BucketId& bucket, const BucketRecord& record) {
      count += 1 + record.spend_samples.size();
      page.bucket_records.emplace_back(bucket, record);
      shards.push_back(shard);
    });
  }
  // Read after the records, because a shard's clock may fall behind when the shard migrates.
  const ClusterState state = ClusterStateCache(client).build_state();
  std::array<Duration, kShardCount> clock_offsets{};
  for (std::uint32_t index = 0; index < kShardCount; ++index)
    clock_offsets[index] = compute_clock_offset(*this, state, index);
  const BudgetIndex::ReadView budgets(budget_index);
  for (std::size_t index = 0; index < shards.size(); ++index) {
    auto& [bucket, record] = page.bucket_records[index];
    if (const auto metadata = budgets.find(bucket.budget)) {
      apply_clock_offset(*record, metadata->kind, clock_offsets[shards[index]]);
    } else if (!budgets.is_dropped(bucket.budget)) {
      throw std::runtime_error("this coordinator has not yet received a new budget; try again");
    }
  }
  position = {.table = Store::Table::kBuckets, .partition = shard};
  return page;
}

WriteBatch BackupPageReader::read_catalog_page(Store::Position& position) const {
  const KeyLayout& keys = client.get_keys();
  PageCursor cursor =
      position.key.empty() ? read_initial_cursor(*this) : PageCursor::parse_key(position.key);
  const CatalogEntry entry = decode_catalog_entry(
      read_at_revision(client, keys.catalog + to_hex(cursor.log_index), cursor.revision));
  const std::string chunk_key = keys.chunks + entry.blob_prefix + to_hex(cursor.chunk_index);
  WriteBatch page = decode_write_batch(entry.chunk_count == 0
                                           ? entry.inline_chunk
                                           : read_at_revision(client, chunk_key, cursor.revision));
  for (BudgetRecord& record : page.budgets) {
    for (Revision& revision : record.revisions) revision.effective_at += cursor.clock_offset;
  }
  if (++cursor.chunk_index >= entry.chunk_count) {
    cursor.chunk_index = 0;
    ++cursor.log_index;
  }
  position.table =
      cursor.log_index > cursor.last_log_index ? Store::Table::kEnd : Store::Table::kBudgets;
  position.key = cursor.to_key();
  return page;
}

}  // namespace allot::coordinator::etcd
