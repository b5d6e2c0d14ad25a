#include <SQLiteCpp/Database.h>
#include <sys/resource.h>

#include <csignal>
#include <format>
#include <fstream>

#include "coordinator/store/sqlite/sqlite_store.h"
#include "coordinator/store/sqlite/tables.h"
#include "tests/unit/store/fixtures.h"

namespace allot::coordinator {
namespace {

namespace fs = std::filesystem;

WriteBatch make_large_batch() {
  WriteBatch batch;
  for (int i = 0; i < 5000; ++i)
    batch.bucket_records.emplace_back(BucketId{1, std::to_string(i)}, BucketRecord());
  return batch;
}

class SqliteTest : public testing::Test {
 protected:
  Snapshot reopen_store(const BootInfo& boot = {"first", Time(100s), WallTime(1000s)}) {
    store_.reset();
    store_ = open_sqlite_store(directory_.get_path("data"), boot);
    return store_->take_snapshot();
  }
  Time reopen_and_read_clock(const BootInfo& boot) {
    reopen_store(boot);
    return boot.uptime + store_->get_clock_offset();
  }
  BucketRecordMap read_records() { return read_bucket_records(*store_); }
  void populate_and_close() {
    store_.reset();
    fs::remove_all(directory_.get_path("data"));
    reopen_store();
    store_->commit({.budgets = {make_budget_record("a", 1, {1})}});
    store_->commit(make_large_batch());
    store_.reset();
  }
  void expect_open_error(const std::string& error_message) {
    const auto open = [&] {
      open_sqlite_store(directory_.get_path("data"), {})->read_buckets([](auto&, auto&) {});
    };
    EXPECT_THAT(open, testing::ThrowsMessage<StoreError>(testing::AllOf(
                          testing::HasSubstr(error_message), testing::HasSubstr(file_))));
  }

  test::TempDir directory_;
  std::string file_ = directory_.get_path("data/allot.db");
  std::unique_ptr<Store> store_;
};

TEST_F(SqliteTest, DroppedBudgetIsPurged) {
  populate_and_close();
  reopen_store();
  store_->commit({.bucket_records = {{{2, "k"}, BucketRecord()}}, .purged_budget_ids = {1}});
  for (int n = 0; n < 1024; ++n) store_->commit({});
  reopen_store();
  EXPECT_EQ(read_records(), (BucketRecordMap{{{2, "k"}, {}}}));
  store_.reset();
  SQLite::Database db(file_);
  EXPECT_EQ(db.execAndGet("SELECT count(*) FROM dropped_budgets").getInt(), 0);
  EXPECT_LT(db.execAndGet("SELECT sum(length(entries)) FROM level_runs").getInt(), 100);
}

TEST_F(SqliteTest, PurgeRewritesOnlyPartitionsWithDroppedEntries) {
  populate_and_close();
  reopen_store();
  store_->commit({.bucket_records = {{{2, "k"}, BucketRecord()}}, .purged_budget_ids = {2}});
  for (int n = 0; n < 1024; ++n) store_->commit({});
  reopen_store();
  EXPECT_EQ(read_records().size(), make_large_batch().bucket_records.size());
  store_.reset();
  EXPECT_EQ(SQLite::Database(file_).execAndGet("SELECT count(*) FROM level_runs").getInt(), 1);
}

TEST_F(SqliteTest, OnlyNewDirectoryIsMadePrivate) {
  reopen_store();
  EXPECT_EQ(fs::status(directory_.get_path("data")).permissions(), fs::perms::owner_all);
  const fs::perms shared = fs::perms::owner_all | fs::perms::group_exec;
  fs::permissions(directory_.get_path("data"), shared);
  reopen_store();
  EXPECT_EQ(fs::status(directory_.get_path("data")).permissions(), shared);
}

TEST_F(SqliteTest, OpeningClearsCleanShutdown) {
  EXPECT_TRUE(reopen_store().clean_shutdown);
  EXPECT_FALSE(reopen_store().clean_shutdown);
  store_->commit({.clean_shutdown = true});
  EXPECT_TRUE(reopen_store().clean_shutdown);
  EXPECT_FALSE(reopen_store().clean_shutdown);
}

TEST_F(SqliteTest, ClockCountsDowntimeButIgnoresWallClockJumps) {
  const Time start = reopen_and_read_clock({"first", Time(100s), WallTime(1000s)});
  EXPECT_EQ(reopen_and_read_clock({"first", Time(150s), WallTime(9999h)}), start + 50s);
  store_->commit({.clock = start + 60s});
  EXPECT_EQ(reopen_and_read_clock({"rebooted", Time(7s), WallTime(99999h)}), start + 67s);
  EXPECT_EQ(reopen_and_read_clock({"on an old machine", Time(500h), WallTime(99999h + 3s)}),
            start + 70s);
  EXPECT_EQ(reopen_and_read_clock({"wall set back", Time(7s), WallTime(0s)}), start + 70s);
  EXPECT_EQ(reopen_and_read_clock({"wall set back", Time(1s), WallTime(0s)}), start + 70s);
}

TEST_F(SqliteTest, SecondOwnerIsRejected) {
  reopen_store();
  expect_open_error("locked");
  store_.reset();
  SQLite::Database other(file_, SQLite::OPEN_READWRITE);
  other.exec("BEGIN EXCLUSIVE");
  expect_open_error("locked");
}

TEST_F(SqliteTest, TruncatedOrOverwrittenFileIsRejected) {
  populate_and_close();
  const auto size = fs::file_size(file_);
  for (const auto truncated_size : {size - 1, size / 2, 4096UL, 50UL, 0UL}) {
    populate_and_close();
    fs::resize_file(file_, truncated_size);
    expect_open_error("corrupt");
  }
  for (const auto offset : {0UL, size - 8192}) {
    populate_and_close();
    std::fstream(file_).seekp(static_cast<std::streamoff>(offset)) << std::string(4096, 'x');
    expect_open_error("corrupt");
  }
  fs::rename(file_, file_ + "-wal");
  expect_open_error("missing");
}

TEST_F(SqliteTest, InvalidContentsAreRejected) {
  const std::map<std::string, std::string> cases{
      {"PRAGMA user_version = 1000", "newer"},
      {"PRAGMA user_version = 0", "version 0"},
      {"DELETE FROM identity", "`identity`"},
      {"PRAGMA application_id = 0", "other program"},
      {"DELETE FROM state", "corrupt"},
      {"DROP TABLE level_runs", "level_runs"},
      {"UPDATE level_log SET entries = substr(entries, 2)", "checksum"},
      {"INSERT INTO level_runs VALUES (-1, 1, 0, '')", "`section`"},
      {"UPDATE revisions SET json = '{}'", "limit is required"}};
  for (const auto& [sql, error_message] : cases) {
    populate_and_close();
    SQLite::Database(file_, SQLite::OPEN_READWRITE).exec(sql);
    expect_open_error(error_message);
  }
}

TEST_F(SqliteTest, MigrationFromFormat1AssignsIdOnceAndKeepsRecords) {
  // The tables of release 0.2.0, with a budget.
  fs::create_directory(directory_.get_path("data"));
  SQLite::Database(file_, SQLite::OPEN_READWRITE | SQLite::OPEN_CREATE)
      .exec(std::format("PRAGMA application_id = {}; PRAGMA user_version = 1; {}",
                        tables::kApplicationId, tables::kSchema) +
            R"(INSERT INTO revisions VALUES (x'61', 0, 1, 1, 0, 0, '{"limit": 5}'))");
  const Snapshot migrated = reopen_store();
  EXPECT_TRUE(is_migrated_store(migrated.identity.id));
  EXPECT_EQ(migrated.identity, StoreIdentity{migrated.identity.id});
  EXPECT_EQ(migrated.budgets.at(0).revisions.at(0).budget->limit, Tokens(5));
  EXPECT_EQ(reopen_store().identity, migrated.identity);
}

TEST_F(SqliteTest, OriginIsRecordedOnlyAtCreation) {
  const BootInfo boot{"first", Time(100s), WallTime(1000s)};
  const auto open_with_budgets = [&](const std::string& directory) {
    return open_sqlite_store(directory_.get_path(directory), boot, StoreOrigin::kBudgetsFile)
        ->take_snapshot()
        .identity;
  };
  populate_and_close();
  EXPECT_EQ(open_with_budgets("data").bootstrapped_at, std::nullopt);
  EXPECT_EQ(open_with_budgets("new").bootstrapped_at, boot.wall_time);
  EXPECT_NE(open_with_budgets("new").id, open_with_budgets("data").id);
}

TEST_F(SqliteTest, OpenSucceedsAfterInterruptedCreation) {
  fs::create_directory(directory_.get_path("data"));
  directory_.write_file("data/allot.db.new", "half a header");
  EXPECT_TRUE(reopen_store().clean_shutdown);
}

TEST_F(SqliteTest, FailedCommitIsRolledBackAndNextCommitSucceeds) {
  reopen_store();
  std::signal(SIGXFSZ, SIG_IGN);
  rlimit original_limit{};
  getrlimit(RLIMIT_FSIZE, &original_limit);
  const rlimit small_limit{.rlim_cur = 40'000, .rlim_max = original_limit.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small_limit);
  EXPECT_THROW(store_->commit(make_large_batch()), StoreError);
  setrlimit(RLIMIT_FSIZE, &original_limit);
  store_->commit({.bucket_records = {{{2, "k"}, BucketRecord()}}});
  EXPECT_EQ(read_records().size(), 1);
  reopen_store();
  EXPECT_EQ(read_records().size(), 1);
}

}  // namespace
}  // namespace allot::coordinator
