#pragma once

#include <SQLiteCpp/Database.h>
#include <SQLiteCpp/Statement.h>

#include <set>

#include "coordinator/store/bucket_log_entry.h"
#include "coordinator/store/store.h"

namespace allot::coordinator {

// The bucket records of the SQLite store. A row for each record would cost several times the rest
// of a check, so the entries of a WriteBatch are one row of `level_log`. Buckets hash into
// partitions. Each partition in turn moves its entries from the log to a sorted run, and compacts
// its runs once they have doubled. So every step is small, and the work is proportional to the
// bytes written.
//
// It caches the tables in memory: recreate it after a failed transaction. Failures throw. Not
// thread-safe.
class SqliteBucketLog {
 public:
  static constexpr std::size_t kPartitionCount = 1024;

  explicit SqliteBucketLog(SQLite::Database& db);

  // Runs in the caller's transaction. A purged budget's id must never be reused.
  void write_batch(const WriteBatch& batch);
  void read_partition(std::size_t index, Store::BucketVisitor visit);

 private:
  using Sequence = std::int64_t;  // Counts the batches.
  struct Partition {
    std::string logged_entries;          // Entries that are in the log and in no run.
    Sequence first_logged_sequence = 0;  // The batch of the first such entry.
    std::int64_t run_bytes = 0;
    std::int64_t compacted_bytes = 0;  // The size of its first run.
  };

  void record_logged_entry(const BucketLogEntry& entry, Sequence sequence);
  std::int64_t append_log_row(const WriteBatch& batch);
  void trim_log();
  void purge_dropped_budgets();
  void add_sorted_run(std::size_t index, const std::string& entries);
  void compact_partition(std::size_t index);
  // Returns the entries oldest first, including overwritten ones.
  std::string read_partition_entries(std::size_t index);
  bool has_dropped_entries(std::size_t index);
  void visit_live_entries(std::size_t index, EntryVisitor visit);

  SQLite::Database& db_;
  std::vector<Partition> partitions_{kPartitionCount};
  Sequence sequence_ = 0;
  std::size_t logged_bytes_ = 0;
  std::size_t next_partition_index_ = 0;
  std::int64_t compaction_credit_ = 0;     // Bytes that this batch may still compact.
  std::set<BudgetId> dropped_budgets_;     // Their entries are ignored until they are purged.
  std::vector<BudgetId> purging_budgets_;  // Dropped before the current purge pass began.
  std::size_t purged_partition_count_ = 0;

  SQLite::Statement put_log_{db_, "INSERT INTO level_log VALUES (?, ?, ?)"};
  SQLite::Statement trim_log_{db_, "DELETE FROM level_log WHERE sequence < ?"};
  SQLite::Statement put_run_{db_, "INSERT INTO level_runs VALUES (?, ?, ?, ?)"};
  SQLite::Statement erase_runs_{db_, "DELETE FROM level_runs WHERE section = ?"};
  SQLite::Statement put_dropped_{db_, "REPLACE INTO dropped_budgets VALUES (?)"};
  SQLite::Statement erase_dropped_{db_, "DELETE FROM dropped_budgets WHERE id = ?"};
};

}  // namespace allot::coordinator
