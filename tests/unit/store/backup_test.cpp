#include <filesystem>

#include "coordinator/store/backup/backup_manager.h"
#include "coordinator/store/sqlite/sqlite_store.h"
#include "tests/unit/store/fixtures.h"

namespace allot::coordinator {
namespace {

BootInfo make_boot_info(Duration uptime) { return {"boot", Time(uptime), WallTime(1000s)}; }

BudgetRecord make_budget(int id) {
  return make_budget_record("b" + std::to_string(id), id, {1, 2});
}

BucketRecord make_record(int spent) {
  return {2, "pro", Tokens(spent), 7, Time(3s), {{Time(4s), Tokens(5)}}, Tokens(6), Time(8s)};
}

// Returns everything that a backup must preserve.
auto read_contents(Store& store) {
  const Snapshot snapshot = store.take_snapshot();
  return std::tuple(snapshot.generation, describe_catalog(snapshot.budgets, snapshot.overrides),
                    read_bucket_records(store));
}

class BackupTest : public testing::Test {
 protected:
  void commit_batch(const WriteBatch& batch) {
    store_->commit(batch);
    backups_.record_commit(batch, now_);
  }
  std::string run_backup(const std::function<void()>& between_chunks = [] {}) {
    BackupManager::BackupChunk chunk = backups_.read_chunk(std::nullopt, now_).value();
    std::string bytes = chunk.bytes;
    while (chunk.next_cursor) {
      between_chunks();
      chunk = backups_.read_chunk(chunk.next_cursor, now_).value();
      bytes += chunk.bytes;
    }
    return bytes;
  }
  std::unique_ptr<Store> restore_backup(const std::string& bytes, const BootInfo& boot,
                                        const std::string& name = "new") {
    restore_sqlite_store(directory_.get_path(name), boot,
                         open_backup(directory_.write_file("backup", bytes)));
    return open_sqlite_store(directory_.get_path(name), boot);
  }

  test::TempDir directory_;
  Time now_{500s};
  std::unique_ptr<Store> store_ =
      open_sqlite_store(directory_.get_path("old"), make_boot_info(10s));
  BackupManager backups_{*store_};
};

TEST_F(BackupTest, BackupDuringCommitsEqualsStoreAtLastChunk) {
  WriteBatch initial_batch{.generation = 9};
  for (int n = 1; n <= 600; ++n) initial_batch.budgets.push_back(make_budget(n));
  for (int n = 0; n < 5000; ++n) {
    initial_batch.overrides.push_back(
        {"b1", std::to_string(n) + '\0' + '\xff', LimitSpec{Tokens(n)}});
    initial_batch.bucket_records.emplace_back(BucketId{BudgetId(1 + n % 20), std::to_string(n)},
                                              make_record(n));
  }
  commit_batch(initial_batch);
  int step = 0;
  const std::string bytes = run_backup([&] {
    ++step;
    commit_batch({.generation = Generation(9 + step),
                  .bucket_records = {{{1, ""}, make_record(step)},
                                     {initial_batch.bucket_records[step * 20].first, std::nullopt}},
                  .purged_budget_ids = {BudgetId(1 + step)},
                  .deleted_budgets = {"b" + std::to_string(1 + step)},
                  .budgets = {make_budget(1000 + step)},
                  .overrides = {{"b1", initial_batch.overrides[step].key},
                                {"b1", "!", LimitSpec{Tokens(step)}}}});
  });
  EXPECT_GE(step, 9);
  store_.reset();
  EXPECT_TRUE(read_contents(*restore_backup(bytes, make_boot_info(1s))) ==
              read_contents(*open_sqlite_store(directory_.get_path("old"), make_boot_info(20s))));
}

TEST_F(BackupTest, RestoredStoreIsUncleanHasNoAgentsAndResumesClock) {
  const WriteBatch final_batch{
      .clean_shutdown = true, .catalog_version = 77, .agents = {{1, "agent", "1"}}};
  const std::string bytes = run_backup([&] { commit_batch(final_batch); });
  for (const Duration uptime : {1s, 90'000s}) {
    const auto store =
        restore_backup(bytes, make_boot_info(uptime), std::to_string(uptime.count()));
    const Snapshot snapshot = store->take_snapshot();
    EXPECT_FALSE(snapshot.clean_shutdown);
    EXPECT_EQ(snapshot.catalog_version, 0);
    EXPECT_TRUE(snapshot.agents.empty());
    EXPECT_EQ(Time(uptime) + store->get_clock_offset(), now_);
  }
}

TEST_F(BackupTest, TruncatedOrDamagedBackupCreatesNoStore) {
  commit_batch({.bucket_records = {{{1, "key"}, make_record(1)}}, .budgets = {make_budget(1)}});
  const std::string backup = run_backup();
  const auto expect_rejected = [&](const std::string& bytes, const char* error_message) {
    EXPECT_THAT([&] { restore_backup(bytes, make_boot_info(1s)); },
                fails_with<std::runtime_error>(error_message));
  };
  for (std::size_t n = 0; n < backup.size(); ++n) {
    std::string damaged = backup;
    damaged[n] ^= 1;
    expect_rejected(damaged, "cannot use the backup");
    expect_rejected(backup.substr(0, n), n < kBackupMagic.size() ? "not made by" : "truncated");
  }
  expect_rejected(backup + backup, "follows the end");
  expect_rejected("Allot backup 2\n", "newer");
  EXPECT_FALSE(std::filesystem::exists(directory_.get_path("new")));
}

TEST_F(BackupTest, IdleAndExcessSessionsAreEnded) {
  std::vector<std::optional<BackupManager::Cursor>> cursors;
  for (std::size_t n = 0; n <= kMaxBackupSessions; ++n)
    cursors.push_back(backups_.read_chunk(std::nullopt, now_ += 1s)->next_cursor);
  EXPECT_FALSE(backups_.read_chunk(cursors.front(), now_));
  now_ += kBackupIdleTimeout;
  commit_batch({});
  EXPECT_FALSE(backups_.read_chunk(cursors[1], now_));
  EXPECT_TRUE(backups_.read_chunk(cursors.back(), now_));
  EXPECT_FALSE(backups_.read_chunk(cursors.back(), now_));
}

}  // namespace
}  // namespace allot::coordinator
