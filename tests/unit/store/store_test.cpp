#include <filesystem>
#include <random>

#include "common/process/clock.h"
#include "coordinator/store/backup/backup_manager.h"
#include "coordinator/store/sqlite/sqlite_store.h"
#include "tests/unit/store/fixtures.h"

// The behaviour that all Store implementations share.
namespace allot::coordinator {
namespace {

// A store with a single client.
class StoreFixture {
 public:
  virtual ~StoreFixture() = default;

  virtual Snapshot reopen_store() = 0;
  virtual Store& get_store() = 0;
  // Commits a `batch` that changes the catalog.
  virtual void commit_catalog_change(const WriteBatch& batch) = 0;
  virtual void restore_backup(const Store::BatchSource& source) = 0;
  // Excludes etcd's history.
  virtual std::size_t get_stored_bytes() = 0;
};

class SqliteStoreFixture final : public StoreFixture {
  Snapshot reopen_store() override {
    store_.reset();
    store_ = open_sqlite_store(directory_.get_path("data"), make_boot_info());
    return store_->take_snapshot();
  }
  Store& get_store() override { return *store_; }
  void commit_catalog_change(const WriteBatch& batch) override { store_->commit(batch); }
  void restore_backup(const Store::BatchSource& source) override {
    store_.reset();
    restore_sqlite_store(directory_.get_path("data"), make_boot_info(), source);
  }
  std::size_t get_stored_bytes() override {
    return std::filesystem::file_size(directory_.get_path("data/allot.db"));
  }

  static BootInfo make_boot_info() { return {"boot", now(), WallTime(1000s)}; }

  test::TempDir directory_;
  std::unique_ptr<Store> store_;
};

class EtcdStoreFixture final : public StoreFixture {
  Snapshot reopen_store() override {
    if (member_) member_->get_store().end_session();
    member_.emplace(make_etcd_options(etcd_));
    member_->snapshot.agents = member_->get_store().read_agents(member_->acquire_all_shards());
    return member_->snapshot;
  }
  Store& get_store() override { return member_->get_store(); }
  void commit_catalog_change(const WriteBatch& batch) override {
    member_->apply_update({.generation = batch.generation,
                           .catalog_version = batch.catalog_version,
                           .purged_budget_ids = batch.purged_budget_ids,
                           .deleted_budgets = batch.deleted_budgets,
                           .budgets = batch.budgets,
                           .overrides = batch.overrides});
    member_->get_store().commit(batch);
    const CatalogLogIndex log_index = member_->assignment.progress.applied;
    EXPECT_TRUE(test::wait_until(
        [&] { return get_min_prepared_index(member_->get_cluster_state()) == log_index; }));
  }
  void restore_backup(const Store::BatchSource& source) override {
    restore_etcd_store(make_etcd_options(etcd_), source);
  }
  std::size_t get_stored_bytes() override { return count_stored_bytes(etcd_, "/allot/"); }

  test::EtcdCluster etcd_;
  std::optional<TestMember> member_;
};

std::unique_ptr<StoreFixture> make_fixture(const std::string& kind) {
  if (kind == "etcd") return std::make_unique<EtcdStoreFixture>();
  return std::make_unique<SqliteStoreFixture>();
}

auto get_store_kinds() { return testing::Values("sqlite"s, "etcd"s); }

class StoreTest : public testing::TestWithParam<std::string> {
 protected:
  StoreTest() { fixture_->reopen_store(); }
  BucketRecordMap read_records() { return read_bucket_records(fixture_->get_store()); }

  std::unique_ptr<StoreFixture> fixture_ = make_fixture(GetParam());
};
INSTANTIATE_TEST_SUITE_P(AllStores, StoreTest, get_store_kinds(),
                         [](auto& test) { return test.param; });

TEST_P(StoreTest, NewStoreIsEmpty) {
  const Snapshot actual = fixture_->reopen_store();
  EXPECT_EQ(std::tie(actual.generation, actual.catalog_version, actual.log_index),
            std::tuple(0U, 0U, 0U));
  EXPECT_TRUE(actual.agents.empty() && actual.budgets.empty() && actual.overrides.empty());
  EXPECT_TRUE(read_records().empty());
}

TEST_P(StoreTest, IdentitySurvivesReopening) {
  StoreIdentity identity = fixture_->reopen_store().identity;
  EXPECT_NE(identity.id, 0);
  EXPECT_FALSE(is_migrated_store(identity.id));
  EXPECT_EQ(identity, StoreIdentity{identity.id});
  identity = {identity.id, WallTime(1s), WallTime(2s), WallTime(3s)};
  fixture_->get_store().write_identity(identity);
  EXPECT_EQ(fixture_->reopen_store().identity, identity);
}

TEST_P(StoreTest, BackupCarriesIdToOtherKindOfStore) {
  const StoreId store_id = fixture_->reopen_store().identity.id;
  test::TempDir directory;
  const auto copy = make_fixture(GetParam() == "etcd" ? "sqlite" : "etcd");
  copy->restore_backup(
      open_backup(directory.write_file("backup", create_backup(fixture_->get_store()))));
  EXPECT_EQ(copy->reopen_store().identity, StoreIdentity{store_id});
}

TEST_P(StoreTest, BackupWithoutIdRestoresAsMigratedStore) {
  fixture_ = make_fixture(GetParam());
  fixture_->restore_backup(
      [](Store::BatchVisitor visit) { visit({.budgets = {make_budget_record("a", 1)}}); });
  const StoreIdentity identity = fixture_->reopen_store().identity;
  EXPECT_TRUE(is_migrated_store(identity.id));
  EXPECT_TRUE(identity.restored_at.has_value());
}

TEST_P(StoreTest, AllRecordsSurviveReopening) {
  const std::vector<AgentRecord> agents{{~0ULL, "\xff", "1", Time(9s)}, {2, "b", "", std::nullopt}};
  const BucketRecord record{
      3, "pro", kMaxSpent, ~0U, Time(-4s), {{Time(5s), Tokens(6)}, {}}, Tokens(7), kNever};
  const BucketRecordMap expected{{{1, ""}, record}, {{1, "\0\xff"s}, {}}};
  const WriteBatch batch{
      .generation = 10,
      .catalog_version = ~0ULL,
      .agents = agents,
      .bucket_records = {expected.begin(), expected.end()},
      .budgets = {make_budget_record("a", 1, {1, 2}), make_budget_record("b", 5, {3})},
      .overrides = {{"a", "\xfe\0"s, LimitSpec{.limit = Tokens(8)}}}};
  fixture_->commit_catalog_change(batch);
  const Snapshot actual = fixture_->reopen_store();
  EXPECT_EQ(std::tie(actual.generation, actual.catalog_version), std::tuple(10U, ~0ULL));
  EXPECT_THAT(actual.agents, testing::UnorderedElementsAreArray(agents));
  EXPECT_EQ(read_records(), expected);
  EXPECT_EQ(describe_catalog(actual.budgets, actual.overrides),
            describe_catalog(batch.budgets, batch.overrides));
}

TEST_P(StoreTest, CommitDeletesAndReplacesRecords) {
  fixture_->commit_catalog_change(
      {.generation = 2,
       .agents = {{1}},
       .bucket_records = {{{1, "x"}, BucketRecord()},
                          {{2, "x"}, BucketRecord()},
                          {{2, "y"}, BucketRecord()}},
       .budgets = {make_budget_record("a", 1), make_budget_record("b", 2, {1, 2})},
       .overrides = {{"a", "x", LimitSpec()}, {"b", "x", LimitSpec()}, {"b", "y", LimitSpec()}}});
  fixture_->commit_catalog_change(
      {.generation = 3,
       .agents = {{2}},
       .deleted_agents = {1, 2},
       .bucket_records = {{{1, "z"}, BucketRecord()}, {{2, "x"}, std::nullopt}},
       .purged_budget_ids = {1},
       .deleted_budgets = {"a"},
       .budgets = {make_budget_record("b", 2, {3})},
       .overrides = {{"b", "x", std::nullopt}}});
  EXPECT_EQ(read_records(), (BucketRecordMap{{{2, "y"}, {}}}));
  const Snapshot actual = fixture_->reopen_store();
  EXPECT_TRUE(actual.agents.empty());
  EXPECT_EQ(read_records(), (BucketRecordMap{{{2, "y"}, {}}}));
  EXPECT_EQ(describe_catalog(actual.budgets, actual.overrides),
            describe_catalog({make_budget_record("b", 2, {3})}, {{"b", "y", LimitSpec()}}));
}

// The budgets, agents, overrides and buckets each exceed one etcd transaction or page.
TEST_P(StoreTest, LargeCommitIsStoredCompletely) {
  WriteBatch batch{.generation = 3000};
  for (BudgetId id = 1000; id < 3000; ++id)
    batch.budgets.push_back(make_budget_record("b" + std::to_string(id), id));
  for (Incarnation n = 1; n <= 2500; ++n) batch.agents.push_back({n, "agent"});
  BucketRecordMap expected;
  for (int n = 10'000; n < 20'000; ++n) {
    const std::string key = std::to_string(n) + make_random_bytes(200, n);
    batch.overrides.push_back({"b1000", key, LimitSpec{Tokens(n)}});
    expected[{1000, key}].spent = Tokens(n);
  }
  batch.bucket_records = {expected.begin(), expected.end()};
  fixture_->commit_catalog_change(batch);
  const Snapshot actual = fixture_->reopen_store();
  EXPECT_TRUE(actual.agents == batch.agents);
  EXPECT_TRUE(read_records() == expected);
  EXPECT_TRUE(describe_catalog(actual.budgets, actual.overrides) ==
              describe_catalog(batch.budgets, batch.overrides));
}

// Writes many times the live data, so that compactions run between the restarts.
TEST_P(StoreTest, BucketRecordsMatchReferenceMapAndAreCompacted) {
  std::mt19937 random;
  BucketRecordMap expected;
  BudgetId oldest_id = 1;
  fixture_->commit_catalog_change(
      {.generation = 3,
       .budgets = {make_budget_record("1", 1), make_budget_record("2", 2),
                   make_budget_record("3", 3)}});
  for (int step = 1; step <= 400; ++step) {
    WriteBatch batch{.generation = oldest_id + 2};
    for (int n = 0; n < 400; ++n) {
      const BucketId bucket{oldest_id + random() % 3, make_random_bytes(500, random() % 3000)};
      std::optional<BucketRecord> record;
      if (random() % 4 != 0) record = expected[bucket] = {.spent = Tokens(step)};
      if (!record) expected.erase(bucket);
      batch.bucket_records.emplace_back(bucket, record);
    }
    fixture_->get_store().commit(batch);
    if (step % 150 == 0) {
      fixture_->commit_catalog_change(
          {.generation = oldest_id + 3,
           .purged_budget_ids = {oldest_id},
           .deleted_budgets = {std::to_string(oldest_id)},
           .budgets = {make_budget_record(std::to_string(oldest_id + 3), oldest_id + 3)}});
      expected.erase(expected.begin(), expected.lower_bound({++oldest_id}));
    }
    if (step % 100 == 0) fixture_->reopen_store();
    if (step % 50 == 0) {
      ASSERT_TRUE(read_records() == expected) << step;
    }
  }
  // 85 MB were written.
  EXPECT_TRUE(test::wait_until([&] { return fixture_->get_stored_bytes() < 50'000'000; }));
}

class CrossStoreTest : public testing::TestWithParam<std::tuple<std::string, std::string>> {};
INSTANTIATE_TEST_SUITE_P(AllStores, CrossStoreTest,
                         testing::Combine(get_store_kinds(), get_store_kinds()), [](auto& test) {
                           return std::get<0>(test.param) + "_to_" + std::get<1>(test.param);
                         });

TEST_P(CrossStoreTest, BackupRestoresCatalogBucketsAndClock) {
  const auto source_fixture = make_fixture(std::get<0>(GetParam()));
  const auto target_fixture = make_fixture(std::get<1>(GetParam()));
  source_fixture->reopen_store();
  WriteBatch batch{.generation = 700, .agents = {{1, "agent"}}};
  for (int n = 1; n <= 600; ++n)
    batch.budgets.push_back(make_budget_record("b" + std::to_string(n), n, {1, 2}));
  for (int n = 0; n < 9000; ++n) {
    batch.overrides.push_back({"b1", make_random_bytes(40, n), LimitSpec{Tokens(n)}});
    batch.bucket_records.emplace_back(
        BucketId{BudgetId(1 + n % 20), std::to_string(n)},
        BucketRecord{
            2, "pro", Tokens(n), 7, Time(3s), {{Time(4s), Tokens(5)}}, Tokens(6), Time(8s)});
  }
  source_fixture->commit_catalog_change(batch);
  source_fixture->commit_catalog_change(
      {.generation = 701, .purged_budget_ids = {2}, .deleted_budgets = {"b2"}});
  const Snapshot expected = source_fixture->reopen_store();
  const Time backup_start = now() + source_fixture->get_store().get_clock_offset();
  test::TempDir directory;
  const Store::BatchSource source =
      open_backup(directory.write_file("backup", create_backup(source_fixture->get_store())));
  target_fixture->restore_backup(source);
  const Snapshot actual = target_fixture->reopen_store();
  EXPECT_EQ(actual.generation, 701);
  EXPECT_TRUE(actual.agents.empty());
  EXPECT_TRUE(describe_catalog(actual.budgets, actual.overrides) ==
              describe_catalog(expected.budgets, expected.overrides));
  EXPECT_TRUE(read_bucket_records(target_fixture->get_store()) ==
              read_bucket_records(source_fixture->get_store()));
  const Time clock = now() + target_fixture->get_store().get_clock_offset();
  EXPECT_TRUE(backup_start <= clock &&
              clock <= now() + source_fixture->get_store().get_clock_offset());
  EXPECT_THAT([&] { target_fixture->restore_backup(source); }, fails_with("already exists"));
}

}  // namespace
}  // namespace allot::coordinator
