#pragma once

// The SQL schema of the SQLite store, and its queries. Private to this directory. Failures throw.

#include <SQLiteCpp/Database.h>
#include <SQLiteCpp/Statement.h>

#include "coordinator/store/sqlite/boot_info.h"

namespace allot::coordinator::tables {

inline constexpr int kApplicationId = 0x416c6c6f;  // "Allo"

// The tables of format version 1, which migrate_schema() upgrades. Times are microseconds on the
// store's clock. sqlite_bucket_log.h explains the last three tables.
inline constexpr const char* kSchema = R"(
  CREATE TABLE state (
    clean INT NOT NULL, generation INT NOT NULL, catalog INT NOT NULL, clock INT NOT NULL,
    clock_offset INT NOT NULL, boot_id BLOB NOT NULL, uptime INT NOT NULL, wall INT NOT NULL);
  INSERT INTO state VALUES (1, 0, 0, 0, 0, x'', 0, 0);
  CREATE TABLE agents (
    incarnation INTEGER PRIMARY KEY, name BLOB NOT NULL, version BLOB NOT NULL, lost_at INT);
  CREATE TABLE revisions (
    budget BLOB, position INT, id INT NOT NULL, generation INT NOT NULL, since INT NOT NULL,
    reset INT NOT NULL, json BLOB NOT NULL, PRIMARY KEY (budget, position)) WITHOUT ROWID;
  CREATE TABLE overrides (
    budget BLOB, key BLOB, json BLOB NOT NULL, PRIMARY KEY (budget, key)) WITHOUT ROWID;
  CREATE TABLE level_log (
    sequence INTEGER PRIMARY KEY, checksum INT NOT NULL, entries BLOB NOT NULL);
  CREATE TABLE level_runs (
    section INT NOT NULL, sequence INT NOT NULL, checksum INT NOT NULL, entries BLOB NOT NULL,
    PRIMARY KEY (section, sequence));
  CREATE TABLE dropped_budgets (id INTEGER PRIMARY KEY);
)";

// These bind strings without copying them.
void bind_value(SQLite::Statement& statement, int index, std::integral auto value) {
  statement.bind(index, static_cast<std::int64_t>(value));
}
inline void bind_value(SQLite::Statement& statement, int index, const std::string& bytes) {
  statement.bindNoCopy(index, static_cast<const void*>(bytes.data()),
                       static_cast<int>(bytes.size()));
}
template <class Clock>
void bind_value(SQLite::Statement& statement, int index,
                std::chrono::time_point<Clock, Duration> time) {
  bind_value(statement, index, time.time_since_epoch().count());
}
template <class Value>
void bind_value(SQLite::Statement& statement, int index, const std::optional<Value>& value) {
  value ? bind_value(statement, index, *value) : statement.bind(index);
}

void bind_values(SQLite::Statement& statement, const auto&... values) {
  [[maybe_unused]] int index = 0;
  (bind_value(statement, ++index, values), ...);
}

void execute_statement(SQLite::Statement& statement, const auto&... values) {
  statement.tryReset();  // reset() would rethrow the error of the previous execution.
  bind_values(statement, values...);
  statement.exec();
}

// Returns the latest format version. A store's version is its user_version.
int get_format_version();
// Upgrades a store from format `version`, in the caller's transaction.
void migrate_schema(SQLite::Database& db, int version);

Snapshot read_snapshot(SQLite::Database& db);
// The store's clock is the machine's uptime plus an offset. Returns the offset at which it resumes,
// such that it never runs backwards or faster than real time, even across reboots.
Duration compute_resume_offset(SQLite::Database& db, const BootInfo& boot);
// As Store::read_page(), but reads no records once `position` has reached the buckets.
WriteBatch read_catalog_page(SQLite::Database& db, Store::Position& position);

// Records `boot` and the clock's `offset`, and clears `clean_shutdown`.
void write_open_marker(SQLite::Database& db, const BootInfo& boot, Duration offset);
void write_identity(SQLite::Database& db, const StoreIdentity& identity);

// Writes a WriteBatch except for its bucket records, in the caller's transaction.
class TableWriter {
 public:
  explicit TableWriter(SQLite::Database& db) : db_(db) {}
  void write_batch(const WriteBatch& batch);

 private:
  SQLite::Database& db_;
  SQLite::Statement put_state_{
      db_, "UPDATE state SET clean = ?, generation = ?, catalog = ?, clock = max(clock, ?)"};
  SQLite::Statement put_agent_{db_, "REPLACE INTO agents VALUES (?, ?, ?, ?)"};
  SQLite::Statement erase_agent_{db_, "DELETE FROM agents WHERE incarnation = ?"};
  SQLite::Statement put_revision_{db_, "INSERT INTO revisions VALUES (?, ?, ?, ?, ?, ?, ?)"};
  SQLite::Statement erase_revisions_{db_, "DELETE FROM revisions WHERE budget = ?"};
  SQLite::Statement put_override_{db_, "REPLACE INTO overrides VALUES (?, ?, ?)"};
  SQLite::Statement erase_override_{db_, "DELETE FROM overrides WHERE budget = ? AND key = ?"};
  SQLite::Statement erase_overrides_{db_, "DELETE FROM overrides WHERE budget = ?"};
};

}  // namespace allot::coordinator::tables
