#include "coordinator/store/sqlite/tables.h"

#include <algorithm>
#include <array>
#include <format>

#include "common/budget/serialization.h"
#include "common/process/log.h"
#include "coordinator/store/identity.h"

namespace allot::coordinator::tables {
namespace {

// Its times are microseconds since the Unix epoch.
void add_identity_table(SQLite::Database& db) {
  db.exec(
      "CREATE TABLE identity (id INT NOT NULL, bootstrapped_at INT, restored_at INT, "
      "adopted_at INT); INSERT INTO identity (id) VALUES (0)");
  write_identity(db, make_migrated_identity());
}

// The step at index n upgrades format version n + 1. New stores run them too. Append a step for
// each format change, and never modify a released one.
constexpr std::array kMigrations{&add_identity_table};

// Reads the rows of a query, column by column. SQLite verifies its pages, but not our values.
class RowReader {
 public:
  // String `parameters` must outlive the reader.
  RowReader(SQLite::Database& db, const char* sql, const auto&... parameters)
      : statement_(db, sql) {
    bind_values(statement_, parameters...);
  }

  bool fetch_row() {
    column_index_ = 0;
    return statement_.executeStep();
  }

  std::string read_bytes() { return statement_.getColumn(column_index_++).getString(); }
  std::int64_t read_integer() {
    const SQLite::Column column = statement_.getColumn(column_index_++);
    if (!column.isInteger()) {
      throw std::runtime_error(
          std::format("it is corrupt: a value of `{}` is out of range", column.getName()));
    }
    return column.getInt64();
  }
  std::uint64_t read_id() { return static_cast<std::uint64_t>(read_integer()); }
  bool read_bool() { return read_integer() != 0; }
  Time read_time() { return Time(Duration(read_integer())); }
  template <class TimePoint>
  std::optional<TimePoint> read_optional_time() {
    if (!statement_.isColumnNull(column_index_)) return TimePoint(Duration(read_integer()));
    ++column_index_;
    return std::nullopt;
  }

  // Parses a JSON column that belongs to `budget`.
  auto read_json(const std::string& budget, auto parse) {
    try {
      return parse(read_bytes());
    } catch (const InvalidInput& error) {
      throw std::runtime_error(std::format("budget {} is corrupt, or cannot be used here: {}",
                                           quote_untrusted(budget), error.what()));
    }
  }

 private:
  SQLite::Statement statement_;
  int column_index_ = 0;
};

void fetch_state_row(RowReader& row) {
  if (!row.fetch_row()) throw std::runtime_error("it is corrupt: the table `state` is empty");
}

StoreIdentity read_identity(SQLite::Database& db) {
  RowReader row(db,
                "SELECT id, bootstrapped_at, restored_at, adopted_at FROM identity WHERE id != 0");
  if (!row.fetch_row()) throw std::runtime_error("it is corrupt: the table `identity` has no id");
  return {row.read_id(), row.read_optional_time<WallTime>(), row.read_optional_time<WallTime>(),
          row.read_optional_time<WallTime>()};
}

// Reads the remaining columns of a `revisions` row of the budget `name`.
void add_revision(RowReader& row, const std::string& name, std::vector<BudgetRecord>& budgets) {
  if (row.read_integer() == 0 || budgets.empty()) budgets.emplace_back();
  budgets.back().id = row.read_id();
  Revision revision{
      .generation = row.read_id(), .effective_at = row.read_time(), .reset = row.read_bool()};
  revision.budget = std::make_shared<const Budget>(
      row.read_json(name, [&](const std::string& json) { return parse_budget_json(name, json); }));
  budgets.back().revisions.push_back(std::move(revision));
}

OverrideDelta read_override(RowReader& row) {
  const std::string budget = row.read_bytes();
  return {budget, row.read_bytes(), row.read_json(budget, parse_stored_limit_spec_json)};
}

using Table = Store::Table;

// Each of these fills `page`, and returns the position of the next page.
Store::Position read_budget_page(SQLite::Database& db, const Store::Position& start,
                                 WriteBatch& page) {
  constexpr std::size_t kMaxRecords = 256;
  RowReader row(db, "SELECT * FROM revisions WHERE budget >= ? ORDER BY budget, position",
                start.budget);
  for (std::string last_name; row.fetch_row();) {
    const std::string name = row.read_bytes();
    if (name != last_name && page.budgets.size() == kMaxRecords) return {Table::kBudgets, name};
    add_revision(row, name, page.budgets);
    last_name = name;
  }
  return {Table::kOverrides};
}

Store::Position read_override_page(SQLite::Database& db, const Store::Position& start,
                                   WriteBatch& page) {
  constexpr std::size_t kMaxRecords = 1024;
  RowReader row(db, "SELECT * FROM overrides WHERE (budget, key) >= (?, ?) ORDER BY budget, key",
                start.budget, start.key);
  while (row.fetch_row()) {
    OverrideDelta delta = read_override(row);
    if (page.overrides.size() == kMaxRecords) return {Table::kOverrides, delta.budget, delta.key};
    page.overrides.push_back(std::move(delta));
  }
  return {Table::kBuckets};
}

}  // namespace

int get_format_version() { return 1 + static_cast<int>(kMigrations.size()); }

void migrate_schema(SQLite::Database& db, int version) {
  for (; version < get_format_version(); ++version) {
    kMigrations.at(version - 1)(db);
    db.exec(std::format("PRAGMA user_version = {}", version + 1));
  }
}

Snapshot read_snapshot(SQLite::Database& db) {
  RowReader state(db, "SELECT clean, generation, catalog FROM state");
  fetch_state_row(state);
  Snapshot snapshot{state.read_bool(), state.read_id(), state.read_id()};
  for (RowReader row(db, "SELECT * FROM agents"); row.fetch_row();) {
    snapshot.agents.push_back(
        {row.read_id(), row.read_bytes(), row.read_bytes(), row.read_optional_time<Time>()});
  }
  for (RowReader row(db, "SELECT * FROM revisions ORDER BY budget, position"); row.fetch_row();)
    add_revision(row, row.read_bytes(), snapshot.budgets);
  for (RowReader row(db, "SELECT * FROM overrides"); row.fetch_row();)
    snapshot.overrides.push_back(read_override(row));
  snapshot.identity = read_identity(db);
  return snapshot;
}

Duration compute_resume_offset(SQLite::Database& db, const BootInfo& boot) {
  RowReader row(db, "SELECT boot_id, uptime, wall, clock_offset, clock FROM state");
  fetch_state_row(row);
  const BootInfo last_open{row.read_bytes(), row.read_time(),
                           WallTime(Duration(row.read_integer()))};
  const Duration last_offset(row.read_integer());
  const Time last_commit_at = row.read_time();
  const Duration min_offset = last_commit_at - boot.uptime;
  if (boot.id == last_open.id) return std::max(last_offset, min_offset);
  // After a reboot, at least `boot.uptime` has passed. But the store may have moved to a machine
  // that has been up for months, so the wall clock may lower that estimate, and never raise it.
  const Time wall_estimate =
      last_open.uptime + last_offset + (boot.wall_time - last_open.wall_time);
  return min_offset +
         std::clamp(wall_estimate - last_commit_at, Duration(), boot.uptime.time_since_epoch());
}

WriteBatch read_catalog_page(SQLite::Database& db, Store::Position& position) {
  RowReader state(db, "SELECT generation FROM state");
  fetch_state_row(state);
  WriteBatch page{.generation = state.read_id(), .store_id = read_identity(db).id};
  if (position.table == Table::kBudgets) {
    position = read_budget_page(db, position, page);
  } else if (position.table == Table::kOverrides) {
    position = read_override_page(db, position, page);
  }
  return page;
}

void write_open_marker(SQLite::Database& db, const BootInfo& boot, Duration offset) {
  SQLite::Statement statement(
      db,
      "UPDATE state SET clean = 0, clock = ?, clock_offset = ?, boot_id = ?, uptime = ?, wall = ?");
  execute_statement(statement, boot.uptime + offset, offset.count(), boot.id, boot.uptime,
                    boot.wall_time);
}

void write_identity(SQLite::Database& db, const StoreIdentity& identity) {
  SQLite::Statement update(
      db, "UPDATE identity SET id = ?, bootstrapped_at = ?, restored_at = ?, adopted_at = ?");
  execute_statement(update, identity.id, identity.bootstrapped_at, identity.restored_at,
                    identity.adopted_at);
}

void TableWriter::write_batch(const WriteBatch& batch) {
  execute_statement(put_state_, batch.clean_shutdown, batch.generation, batch.catalog_version,
                    batch.clock);
  for (const AgentRecord& agent : batch.agents) {
    execute_statement(put_agent_, agent.incarnation, agent.name, agent.version, agent.lost_at);
  }
  for (const Incarnation agent : batch.deleted_agents) execute_statement(erase_agent_, agent);
  for (const std::string& name : batch.deleted_budgets) {
    execute_statement(erase_revisions_, name);
    execute_statement(erase_overrides_, name);
  }
  for (const BudgetRecord& record : batch.budgets) {
    const std::string& name = record.revisions.back().budget->name;
    execute_statement(erase_revisions_, name);
    int position = 0;
    for (const Revision& revision : record.revisions) {
      execute_statement(put_revision_, name, position++, record.id, revision.generation,
                        revision.effective_at, revision.reset, to_json(*revision.budget));
    }
  }
  for (const auto& [budget, key, limit_spec] : batch.overrides) {
    limit_spec ? execute_statement(put_override_, budget, key, to_stored_json(*limit_spec))
               : execute_statement(erase_override_, budget, key);
  }
}

}  // namespace allot::coordinator::tables
