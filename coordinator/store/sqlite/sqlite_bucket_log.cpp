#include "coordinator/store/sqlite/sqlite_bucket_log.h"

#include "common/wire/shard.h"
#include "coordinator/store/sqlite/tables.h"

namespace allot::coordinator {
namespace {

using tables::execute_statement;

constexpr std::size_t kMaxLoggedBytes = std::size_t{2} << 20;
constexpr std::size_t kTypicalEntryBytes = 64;
constexpr std::int64_t kMinCompactionBytes = 16 << 10;
// Compacting at each doubling reads two bytes per byte written; the rest clears any backlog.
constexpr std::int64_t kCompactionCreditFactor = 4;

std::uint64_t compute_checksum(std::string_view entries) { return hash_bytes(entries, 0); }

std::size_t compute_partition_index(const BucketLogEntry& entry) {
  return hash_bytes(entry.get_id_bytes(), 0) % SqliteBucketLog::kPartitionCount;
}

// `row` starts with a checksum and its entries. The result is valid until the next row is fetched.
std::string_view read_verified_entries(SQLite::Statement& row) {
  const SQLite::Column column = row.getColumn(1);
  const auto* bytes = static_cast<const char*>(column.getBlob());
  const std::string_view entries(bytes, column.getBytes());
  if (compute_checksum(entries) != static_cast<std::uint64_t>(row.getColumn(0).getInt64())) {
    throw std::runtime_error("it is corrupt: some bucket records do not match their checksum");
  }
  return entries;
}

}  // namespace

SqliteBucketLog::SqliteBucketLog(SQLite::Database& db) : db_(db) {
  std::vector<Sequence> last_run_sequences(kPartitionCount);
  for (SQLite::Statement row(
           db_, "SELECT section, sequence, length(entries) FROM level_runs ORDER BY 1, 2");
       row.executeStep();) {
    const std::size_t index = row.getColumn(0).getInt64();
    if (index >= kPartitionCount)
      throw std::runtime_error("it is corrupt: a `section` is out of range");
    Partition& partition = partitions_[index];
    partition.run_bytes += row.getColumn(2).getInt64();
    if (last_run_sequences[index] == 0) partition.compacted_bytes = partition.run_bytes;
    last_run_sequences[index] = row.getColumn(1).getInt64();
    sequence_ = std::max(sequence_, last_run_sequences[index]);
  }
  for (SQLite::Statement row(db_, "SELECT checksum, entries, sequence FROM level_log ORDER BY 3");
       row.executeStep();) {
    const Sequence sequence = row.getColumn(2).getInt64();
    sequence_ = std::max(sequence_, sequence);
    for_each_entry(read_verified_entries(row), [&](const BucketLogEntry& entry) {
      if (sequence > last_run_sequences[compute_partition_index(entry)])
        record_logged_entry(entry, sequence);
    });
  }
  for (SQLite::Statement row(db_, "SELECT id FROM dropped_budgets"); row.executeStep();) {
    dropped_budgets_.insert(row.getColumn(0).getInt64());
  }
}

void SqliteBucketLog::record_logged_entry(const BucketLogEntry& entry, Sequence sequence) {
  Partition& partition = partitions_[compute_partition_index(entry)];
  if (partition.logged_entries.empty()) partition.first_logged_sequence = sequence;
  partition.logged_entries += entry.get_bytes();
  logged_bytes_ += entry.get_bytes().size();
}

void SqliteBucketLog::write_batch(const WriteBatch& batch) {
  ++sequence_;
  compaction_credit_ = std::min<std::int64_t>(compaction_credit_, 0) +
                       kCompactionCreditFactor * append_log_row(batch);
  for (const BudgetId id : batch.purged_budget_ids) {
    execute_statement(put_dropped_, id);
    dropped_budgets_.insert(id);
  }
  if (logged_bytes_ > kMaxLoggedBytes || !dropped_budgets_.empty()) {
    purge_dropped_budgets();
    trim_log();
  }
}

// Returns the size of the row in bytes.
std::int64_t SqliteBucketLog::append_log_row(const WriteBatch& batch) {
  std::string entries;
  entries.reserve(batch.bucket_records.size() * kTypicalEntryBytes);
  for (const auto& [bucket, record] : batch.bucket_records)
    BucketLogEntry::append(bucket, record, entries);
  // A separate loop, so that the cache misses of its scattered writes overlap.
  for_each_entry(entries,
                 [&](const BucketLogEntry& entry) { record_logged_entry(entry, sequence_); });
  if (!entries.empty()) execute_statement(put_log_, sequence_, compute_checksum(entries), entries);
  return std::ssize(entries);
}

void SqliteBucketLog::trim_log() {
  for (; logged_bytes_ > kMaxLoggedBytes;
       next_partition_index_ = (next_partition_index_ + 1) % kPartitionCount) {
    const Partition& partition = partitions_[next_partition_index_];
    if (partition.logged_entries.empty()) continue;
    if (compaction_credit_ > 0 &&
        partition.run_bytes > 2 * partition.compacted_bytes + kMinCompactionBytes) {
      compaction_credit_ -= partition.run_bytes;
      compact_partition(next_partition_index_);
    } else {
      add_sorted_run(next_partition_index_, partition.logged_entries);
    }
  }
  Sequence min_needed_sequence = sequence_ + 1;
  for (const Partition& partition : partitions_) {
    if (!partition.logged_entries.empty())
      min_needed_sequence = std::min(min_needed_sequence, partition.first_logged_sequence);
  }
  execute_statement(trim_log_, min_needed_sequence);
}

// Scans one partition per batch, and compacts it if it has entries of a dropped budget.
void SqliteBucketLog::purge_dropped_budgets() {
  if (dropped_budgets_.empty()) return;
  if (purged_partition_count_ == 0)
    purging_budgets_.assign(dropped_budgets_.begin(), dropped_budgets_.end());
  if (has_dropped_entries(purged_partition_count_)) compact_partition(purged_partition_count_);
  if (++purged_partition_count_ < kPartitionCount) return;
  purged_partition_count_ = 0;
  for (const BudgetId id : purging_budgets_) {
    execute_statement(erase_dropped_, id);
    dropped_budgets_.erase(id);
  }
}

// The run supersedes the partition's entries in the log, so even an empty run is written.
void SqliteBucketLog::add_sorted_run(std::size_t index, const std::string& entries) {
  execute_statement(put_run_, index, sequence_, compute_checksum(entries), entries);
  partitions_[index].run_bytes += std::ssize(entries);
  logged_bytes_ -= partitions_[index].logged_entries.size();
  std::string().swap(partitions_[index].logged_entries);
}

void SqliteBucketLog::compact_partition(std::size_t index) {
  std::string live_entries;
  visit_live_entries(index,
                     [&](const BucketLogEntry& entry) { live_entries += entry.get_bytes(); });
  execute_statement(erase_runs_, index);
  add_sorted_run(index, live_entries);
  partitions_[index].run_bytes = partitions_[index].compacted_bytes = std::ssize(live_entries);
}

std::string SqliteBucketLog::read_partition_entries(std::size_t index) {
  std::string entries;
  entries.reserve(partitions_[index].run_bytes + partitions_[index].logged_entries.size());
  SQLite::Statement row(
      db_, "SELECT checksum, entries FROM level_runs WHERE section = ? ORDER BY sequence");
  tables::bind_values(row, index);
  while (row.executeStep()) entries += read_verified_entries(row);
  entries += partitions_[index].logged_entries;
  return entries;
}

bool SqliteBucketLog::has_dropped_entries(std::size_t index) {
  bool found = false;
  for_each_entry(read_partition_entries(index), [&](const BucketLogEntry& entry) {
    found = found || dropped_budgets_.contains(entry.get_budget_id());
  });
  return found;
}

void SqliteBucketLog::visit_live_entries(std::size_t index, EntryVisitor visit) {
  for_each_live_entry(read_partition_entries(index), [&](const BucketLogEntry& entry) {
    if (!dropped_budgets_.contains(entry.get_budget_id())) visit(entry);
  });
}

void SqliteBucketLog::read_partition(std::size_t index, Store::BucketVisitor visit) {
  visit_live_entries(index, [&](const BucketLogEntry& entry) {
    visit(entry.get_bucket_id(), entry.decode_record());
  });
}

}  // namespace allot::coordinator
