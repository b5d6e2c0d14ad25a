#include <random>
#include <set>

#include "common/process/clock.h"
#include "coordinator/store/backup/backup_manager.h"
#include "coordinator/store/etcd/compaction_policy.h"
#include "coordinator/store/etcd/etcd_bucket_log.h"
#include "coordinator/store/etcd/values.h"
#include "tests/unit/store/fixtures.h"

// The behaviour specific to the etcd store, while etcd is healthy.
namespace allot::coordinator {
namespace {

using test::wait_until;

// Returns an update that is too large for one etcd transaction.
CatalogUpdate make_large_update(CatalogLogIndex log_index) {
  CatalogUpdate update{
      .generation = 1, .budgets = {make_budget_record("a", 1)}, .log_index = log_index};
  for (int n = 0; n < 4000; ++n)
    update.overrides.push_back({"a", make_random_bytes(500, n), LimitSpec()});
  return update;
}

class EtcdTest : public testing::Test {
 protected:
  void open_store(const std::string& prefix = "/allot/") {
    open_etcd_store(make_etcd_options(etcd_, prefix), "http://other")->end_session();
  }
  void put_key(const std::string& key, const std::string& value) {
    client_.execute_txn(etcd::Txn().put(key, value));
  }
  std::size_t count_keys(const std::string& prefix) { return read_key_sizes(etcd_, prefix).size(); }

  test::EtcdCluster etcd_;
  EtcdOptions options_ = make_etcd_options(etcd_);
  etcd::EtcdEndpoints endpoints_{options_};
  etcd::EtcdClient client_{endpoints_};
  const etcd::KeyLayout& keys_ = endpoints_.keys;
};

TEST_F(EtcdTest, NewStoreHasAllShardsInOneReleasedAssignment) {
  const Time start = now();
  TestMember member(options_);
  const ClusterState state = member.get_cluster_state();
  ASSERT_EQ(state.assignments.size(), 1);
  const ShardAssignment& first = state.assignments[0];
  EXPECT_EQ(std::tuple(first.state, first.progress, first.shards.size()),
            std::tuple(ShardAssignment::State::kReleasedSaved, CatalogProgress(), kShardCount));
  EXPECT_LT(first.shards[0].epoch, Epoch{1} << 56);
  EXPECT_THAT(state.sessions, testing::Contains(coordinator::MemberSession{first.session_id, false,
                                                                           "", Time(24h)}));
  const auto local_session = std::ranges::find(state.sessions, member.get_store().get_session_id(),
                                               &coordinator::MemberSession::id);
  EXPECT_EQ(std::tuple(local_session->live, local_session->url), std::tuple(true, "http://member"));
  const Time clock = now() + member.get_store().get_clock_offset();
  EXPECT_TRUE(clock >= Time(24h) && clock <= Time(24h) + (now() - start));
}

TEST_F(EtcdTest, StaleAssignmentWriteConflictsAndEachWriteIsAnEvent) {
  TestMember first(options_);
  TestMember second(options_);
  ShardAssignment stale = second.get_cluster_state().assignments.at(0);
  first.acquire_all_shards();
  second.assignment.shards = std::exchange(stale.shards, {});
  EXPECT_THROW(
      second.get_store().write_assignment({.local = second.assignment, .acquired_from = stale}),
      StoreConflict);
  const ShardAssignment released{77,
                                 first.assignment.session_id,
                                 ShardAssignment::State::kReleasedUnsavedWithLeases,
                                 {},
                                 {{63, 9, -5s}}};
  first.assignment.shards.pop_back();
  first.get_store().write_assignment({.local = first.assignment, .released = released});
  EXPECT_THROW(
      first.get_store().write_assignment({.local = first.assignment, .released = released}),
      StoreConflict);
  for (Generation swept = 1; swept <= 20; ++swept) {
    first.assignment.progress.swept = swept;
    first.get_store().write_assignment({.local = first.assignment});
  }
  ASSERT_TRUE(wait_until(
      [&] { return second.get_cluster_state().assignments.back().progress.swept == 20; }));
  std::set<Generation> seen;
  for (const ClusterEvent& event : second.get_events())
    seen.insert(event.state.assignments.back().progress.swept);
  EXPECT_EQ(seen.size(), 21);
  EXPECT_EQ(second.get_cluster_state().assignments.size(), 2);
  EXPECT_EQ(second.get_cluster_state().assignments[0].shards, released.shards);
}

TEST_F(EtcdTest, CatalogUpdatesCommitInOrderAndReachEverySession) {
  TestMember first(options_);
  TestMember second(options_);
  const CatalogUpdate large = make_large_update(1);
  first.get_store().commit(large);
  EXPECT_THROW(second.get_store().commit(large), StoreConflict);
  EXPECT_THROW(second.get_store().commit({.log_index = 1}), StoreConflict);
  EXPECT_THROW(second.get_store().commit({.log_index = 3}), StoreConflict);
  const CatalogUpdate small{
      .generation = 5, .catalog_version = 6, .resets = {{1, "k"}, {1, ""}}, .log_index = 2};
  second.get_store().commit(small);
  TestMember late(options_);
  EXPECT_TRUE(late.snapshot.budgets.empty()) << "no update is prepared";
  for (const TestMember* member : {&first, &second, &late}) {
    const std::vector<CatalogUpdate> actual = member->wait_for_updates(2);
    ASSERT_EQ(actual.size(), 2);
    EXPECT_TRUE(describe_catalog(actual[0].budgets, actual[0].overrides) ==
                describe_catalog(large.budgets, large.overrides));
    EXPECT_EQ(std::tie(actual[1].generation, actual[1].catalog_version, actual[1].resets),
              std::tie(small.generation, small.catalog_version, small.resets));
  }
}

TEST_F(EtcdTest, DroppedBudgetRecordsArePurgedOnlyOnceDropIsPrepared) {
  TestMember member(options_);
  member.acquire_all_shards();
  member.apply_update({.generation = 1, .budgets = {make_budget_record("a", 1)}});
  member.propose_update({.generation = 2, .purged_budget_ids = {1}, .deleted_budgets = {"a"}});
  member.get_store().commit(
      {.bucket_records = {{{1, "k"}, BucketRecord()}, {{9, "unknown budget"}, BucketRecord()}}});
  std::vector<BucketId> found;
  member.get_store().read_shard(compute_shard(compute_shard_seed("a"), "k"),
                                [&](const BucketId& id, auto&) { found.push_back(id); });
  EXPECT_EQ(found, (std::vector<BucketId>{{1, "k"}}));
  EXPECT_EQ(read_bucket_records(TestMember(options_).get_store()).size(), 1);
  member.apply_update({.generation = 2});
  EXPECT_TRUE(wait_until([&] { return count_keys(keys_.bucket_logs) == 0; }));
}

TEST_F(EtcdTest, CatalogLogIsCompactedOnceAllLiveSessionsAppliedIt) {
  TestMember member(options_);
  member.acquire_all_shards();
  TestMember idle(options_, false);
  member.apply_update(make_large_update(1));
  for (int n = 2; n <= 80; ++n) {
    member.apply_update({.generation = Generation(n),
                         .deleted_budgets = {"a"},
                         .budgets = {make_budget_record("b", 2, {n})}});
  }
  put_key(keys_.chunks + etcd::to_hex(5) + '/' + etcd::to_hex(6) + '/' + etcd::to_hex(0),
          "chunk of an ended session");
  EXPECT_TRUE(wait_until([&] { return count_keys(keys_.chunks + etcd::to_hex(5) + '/') == 0; }));
  idle.start_watching();
  EXPECT_EQ(idle.wait_for_updates(80).size(), 80);
  EXPECT_EQ(count_keys(keys_.catalog), 81);
  idle.get_store().end_session();
  EXPECT_TRUE(
      wait_until([&] { return count_keys(keys_.catalog) == 2 && count_keys(keys_.chunks) == 0; }));
  const Snapshot actual = TestMember(options_).snapshot;
  EXPECT_EQ(std::tie(actual.log_index, actual.generation), std::tuple(80U, 80U));
  EXPECT_EQ(describe_catalog(actual.budgets, actual.overrides),
            describe_catalog({make_budget_record("b", 2, {80})}, {}));
}

TEST_F(EtcdTest, ConcurrentCompactionsAndWritesLoseNoRecords) {
  TestMember member(options_);
  member.acquire_all_shards();
  const CatalogUpdate catalog{.generation = 1, .budgets = {make_budget_record("a", 1)}};
  member.apply_update(catalog);
  std::vector<std::string> keys;  // All in shard 0, and too many for one transaction.
  for (int n = 0; keys.size() < 1500; ++n) {
    if (compute_shard(compute_shard_seed("a"), make_random_bytes(500, n)) == 0)
      keys.push_back(make_random_bytes(500, n));
  }
  const etcd::BudgetIndex index(catalog);
  std::atomic<int> compaction_count = 0;
  const auto run_compactions = [&](const std::stop_token& stop, MemberSessionId session_id) {
    etcd::EtcdClient client(endpoints_);
    etcd::EtcdBucketLog log(index);
    log.set_owned_shards({{0}});
    while (!stop.stop_requested()) {
      log.read_shard(client, 0, [](auto&, auto&) {});
      log.mark_all_for_purge();
      compaction_count += log.compact_if_due(client, session_id, 0) ? 1 : 0;
    }
  };
  const std::array compaction_threads{std::jthread(run_compactions, 1),
                                      std::jthread(run_compactions, 2)};
  std::mt19937 random;
  BucketRecordMap expected;
  for (int step = 0; step < 100 || compaction_count < 10; ++step) {
    WriteBatch batch;
    for (int n = 0; n < 200; ++n) {
      const BucketId bucket{1, keys[random() % keys.size()]};
      const bool deleted = random() % 4 == 0;
      batch.bucket_records.emplace_back(bucket, expected[bucket] = {.spent = Tokens(step)});
      if (deleted) batch.bucket_records.emplace_back(expected.extract(bucket).key(), std::nullopt);
    }
    member.get_store().commit(batch);
    if (step % 10 == 9) {
      ASSERT_TRUE(read_bucket_records(member.get_store()) == expected) << step;
    }
  }
  EXPECT_TRUE(wait_until([&] { return count_stored_bytes(etcd_, keys_.bucket_logs) < 4'000'000; }));
}

TEST_F(EtcdTest, BackupTimesAreOnStoreClockAndNeverEarly) {
  TestMember owner(options_);
  owner.acquire_all_shards();
  for (OwnedShard& shard : owner.assignment.shards) shard.clock_offset = -1h * (1 + shard.shard);
  const Duration offset =
      owner.assignment.shards[compute_shard(compute_shard_seed("a"), "k")].clock_offset;
  const Time start = now();
  const Time clock = start + owner.get_store().get_clock_offset();
  BudgetRecord budget = make_budget_record("a", 1);
  budget.revisions[0].effective_at = clock - 1h;
  owner.apply_update({.generation = 2, .budgets = {budget}});
  owner.get_store().commit({.bucket_records = {{{1, "k"}, BucketRecord{.at = clock + offset}}}});
  owner.propose_update({.generation = 3, .budgets = {make_budget_record("unprepared", 3)}});
  TestMember other(options_);
  for (TestMember* member : {&owner, &other}) {
    test::TempDir directory;
    std::vector<Time> times;
    open_backup(directory.write_file("backup", create_backup(member->get_store())))(
        [&](const WriteBatch& page) {
          for (const auto& [bucket, record] : page.bucket_records) times.push_back(record->at);
          for (const BudgetRecord& record : page.budgets)
            times.push_back(record.revisions[0].effective_at);
        });
    const Time expected_time = start + member->get_store().get_clock_offset();
    const Duration tolerance = member == &owner ? 0s : now() - start + 10s;
    EXPECT_THAT(times, testing::AllOf(testing::SizeIs(2), testing::Each(testing::Ge(expected_time)),
                                      testing::Each(testing::Le(expected_time + tolerance))));
  }
}

TEST_F(EtcdTest, RestoreIsExclusiveAndAtomic) {
  const WriteBatch page{.clock = Time(9h),
                        .bucket_records = {{{1, "k"}, BucketRecord()}},
                        .budgets = {make_budget_record("a", 1)}};
  int pass_count = 0;
  const Store::BatchSource failing_source = [&](Store::BatchVisitor visit) {
    EXPECT_THAT([&] { open_store(); }, fails_with("a restore is in progress"));
    for (int n = 0; n < 3; ++n)
      visit({.bucket_records = {20'000, {{1, make_random_bytes(100, n)}, BucketRecord()}}});
    visit(page);
    if (++pass_count == 2) throw std::runtime_error("truncated");
  };
  EXPECT_THAT([&] { restore_etcd_store(options_, failing_source); }, fails_with("truncated"));
  EXPECT_EQ(count_keys(keys_.prefix), 0);
  // The keys that a killed restore leaves.
  put_key(keys_.format, "allot restoring");
  put_key(keys_.get_bucket_log_prefix(0) + "stale", "stale");
  restore_etcd_store(options_, [&](Store::BatchVisitor visit) { visit(page); });
  TestMember member(options_);
  const ShardAssignment assignment = member.get_cluster_state().assignments.at(0);
  const CatalogLogIndex log_index = member.snapshot.log_index;
  EXPECT_EQ(std::tuple(assignment.state, assignment.progress),
            std::tuple(ShardAssignment::State::kReleasedUnsavedWithLeases,
                       CatalogProgress{log_index, log_index}));
  EXPECT_THAT(
      member.get_cluster_state().sessions,
      testing::Contains(coordinator::MemberSession{assignment.session_id, false, "", Time(9h)}));
  EXPECT_NE(member.snapshot.catalog_version, 0);
  EXPECT_EQ(read_bucket_records(member.get_store()).size(), 1);
}

TEST_F(EtcdTest, StoreWithoutIdentityGetsOneAndKeepsItsFormat) {
  open_store();
  client_.execute_txn(etcd::Txn().erase({keys_.identity}));
  const StoreIdentity identity = TestMember(options_).snapshot.identity;
  EXPECT_TRUE(is_migrated_store(identity.id));
  EXPECT_EQ(TestMember(options_).snapshot.identity, identity);
  EXPECT_EQ(client_.read_range({{keys_.format}}).key_values.at(0).value, "allot 1")
      << "coordinators of release 0.2.0 must be able to rejoin during a rolling upgrade";
}

TEST_F(EtcdTest, JoinWithOtherStoresCatalogFailsUntilAdoption) {
  TestMember member(options_);
  TestMember observer(options_);
  StoreIdentity identity = member.snapshot.identity;
  const auto rejoin = [&] {
    open_etcd_store(options_, "", StoreOrigin::kEmpty, {identity.id + 2, true, 1h});
  };
  EXPECT_THAT(rejoin, fails_with("`allotctl adopt`"));
  EXPECT_EQ(count_keys(keys_.live_sessions), 2);
  identity.adopted_at = get_wall_time();
  member.get_store().write_identity(identity);
  EXPECT_NO_THROW(rejoin());
  EXPECT_TRUE(wait_until([&] { return observer.get_cluster_state().identity == identity; }));
}

TEST_F(EtcdTest, StoresWithDifferentPrefixesAreIsolated) {
  TestMember member(make_etcd_options(etcd_, "/a"));
  member.acquire_all_shards();
  member.apply_update({.generation = 1, .budgets = {make_budget_record("a", 1)}});
  EXPECT_TRUE(TestMember(make_etcd_options(etcd_, "/ab")).snapshot.budgets.empty());
  EXPECT_EQ(TestMember(make_etcd_options(etcd_, "/a/")).snapshot.budgets.size(), 1);
  EXPECT_THAT([&] { open_store("/a/b/c"); }, fails_with("inside"));
  EXPECT_THAT([&] { open_store("/"); }, fails_with("not Allot's"));
}

TEST_F(EtcdTest, InvalidContentsAreRejected) {
  const std::vector<std::array<std::string, 3>> cases{
      {"format", "allot 2", "newer"},
      {"format", "yaml", "not Allot's"},
      {"board/head", etcd::to_hex(1), "update is missing"},
      {"board/identity", "", "id is 0"},
      {"board/clock/x", "", "corrupt"},
      {"board/tenure/" + etcd::to_hex(1), "\xff", "malformed"},
      {"catalog/" + etcd::to_hex(0), etcd::encode_catalog_entry({true, "", "gone/", 1}), "missing"},
      {"levels/07/" + etcd::to_hex(1) + etcd::to_hex(1), "junk", "malformed"},
      {"levels/07/" + etcd::to_hex(1 << 30) + etcd::to_hex(1), "", "copied from another etcd"}};
  int n = 0;
  for (const auto& [key, value, error_message] : cases) {
    const std::string prefix = std::to_string(++n) + '/';
    open_store(prefix);
    put_key(prefix + key, value);
    EXPECT_THAT(
        [&] { read_bucket_records(*open_etcd_store(make_etcd_options(etcd_, prefix), "")); },
        testing::AllOf(fails_with(error_message), fails_with(etcd_.get_url(0))));
  }
  EXPECT_EQ(count_keys("3/board/live/"), 0)
      << "a session that cannot read the catalog ends at once";
}

TEST_F(EtcdTest, SessionBeyondMaxMembersIsRejected) {
  open_store();
  for (MemberSessionId session_id = 1; session_id <= kMaxMembers; ++session_id) {
    if (session_id == kMaxMembers) open_store();
    put_key(keys_.clocks + etcd::to_hex(session_id), etcd::encode_clock({}));
    put_key(keys_.live_sessions + etcd::to_hex(session_id), "http://other");
  }
  EXPECT_THAT([&] { open_store(); }, fails_with("the maximum"));
}

TEST(EtcdHistory, RetentionIsFiveMinutesOrSessionByteLimit) {
  using etcd::CompactionPolicy;
  // With one revision per second, returns the minimum and maximum seconds of history retained.
  const auto compute_retention_range = [](std::uint64_t bytes_per_second,
                                          std::size_t session_count) {
    CompactionPolicy policy;
    std::set<etcd::EtcdRevision> retained_seconds;
    for (etcd::EtcdRevision second = 0, compacted_revision = 0; second < 2000; ++second) {
      const auto revision = policy.record_sample(
          {Time(second * 1s), second, second * bytes_per_second}, session_count);
      if (revision) policy.record_compaction(compacted_revision = *revision);
      if (second > 1000) retained_seconds.insert(second - compacted_revision);
    }
    return std::pair(*retained_seconds.begin(), *retained_seconds.rbegin());
  };
  EXPECT_THAT(compute_retention_range(100, 1), testing::Pair(301, 331));
  EXPECT_THAT(compute_retention_range(CompactionPolicy::kMaxHistoryBytes / 40, 1),
              testing::Pair(21, 41));
  EXPECT_THAT(compute_retention_range(CompactionPolicy::kMaxHistoryBytes / 40, 4),
              testing::Pair(6, 11));
}

}  // namespace
}  // namespace allot::coordinator
