#include <filesystem>
#include <format>

#include "common/process/clock.h"
#include "coordinator/store/etcd/compaction_policy.h"
#include "coordinator/store/etcd/etcd_lease.h"
#include "coordinator/store/etcd/values.h"
#include "tests/unit/store/fixtures.h"

// The etcd store while sessions end, and while etcd fails or rejects requests.
namespace allot::coordinator {
namespace {

void compact_all_history(const test::EtcdCluster& etcd) {
  etcd::EtcdEndpoints endpoints(make_etcd_options(etcd));
  const etcd::EtcdRevision latest = etcd::EtcdClient(endpoints).read_range({{"any"}}).revision;
  etcd.call_gateway(0, "kv/compaction", std::format(R"({{"revision":{}}})", latest));
}

// Commits a catalog update and a bucket record, with retries, and waits until both are visible.
void write_update_and_record(TestMember& member, CatalogLogIndex log_index) {
  EXPECT_TRUE(test::wait_until([&] {
    try {
      member.get_store().commit({.generation = log_index,
                                 .budgets = {make_budget_record("a", 1)},
                                 .log_index = log_index});
    } catch (const StoreConflict&) {  // NOLINT(bugprone-empty-catch): an earlier attempt won.
    }
    return true;
  }));
  EXPECT_EQ(member.wait_for_updates(log_index).size(), log_index);
  EXPECT_TRUE(test::wait_until([&] {
    member.get_store().commit(
        {.bucket_records = {{{1, "k"}, BucketRecord{.generation = log_index}}}});
    return read_bucket_records(member.get_store()).at({1, "k"}).generation == log_index;
  }));
}

TEST(EtcdFault, ExpiredSessionCannotWriteAndIsGarbageCollected) {
  const test::EtcdCluster etcd;
  TestMember other(make_etcd_options(etcd));
  TestMember member(make_etcd_options(etcd));
  ClusterStore& store = member.get_store();
  member.acquire_all_shards();
  member.apply_update({.generation = 1, .budgets = {make_budget_record("a", 1)}});
  store.commit({.agents = {{1}}});
  member.stop_renewing();
  const Time renewed_at = now();
  ASSERT_TRUE(store.renew_session());
  ASSERT_TRUE(test::wait_until([&] { return !member.is_session_live(store.get_session_id()); }));
  EXPECT_GE(now() - renewed_at, kMemberSessionTtl);
  EXPECT_FALSE(store.renew_session());
  EXPECT_THAT([&] { store.commit({.bucket_records = {{{1, "k"}, BucketRecord()}}}); },
              fails_with("ended"));
  EXPECT_THAT([&] { store.commit({.log_index = 2}); }, fails_with("ended"));
  EXPECT_THAT([&] { store.write_assignment({.local = member.assignment}); }, fails_with("ended"));
  EXPECT_TRUE(read_bucket_records(other.get_store()).empty());

  ASSERT_TRUE(test::wait_until([&] { return !other.is_session_live(store.get_session_id()); }));
  EXPECT_EQ(other.get_store().read_agents(store.get_session_id()).size(), 1);
  other.acquire_all_shards();
  TestMember empty(make_etcd_options(etcd));
  empty.get_store().write_assignment({.local = empty.assignment});
  empty.get_store().end_session();
  EXPECT_TRUE(test::wait_until([&] { return other.get_cluster_state().sessions.size() == 1; }));
  EXPECT_EQ(other.get_cluster_state().assignments.size(), 1);
  EXPECT_TRUE(read_key_sizes(etcd, "/allot/agents/").empty());
}

TEST(EtcdFault, FenceIgnoresRepeatedWriteAndRejectsLateWrite) {
  const test::EtcdCluster etcd;
  etcd::EtcdEndpoints endpoints(make_etcd_options(etcd));
  etcd::EtcdClient client(endpoints);
  client.send_request("lease/grant", R"({"ID":"7","TTL":600})");
  etcd::Fence fence(client, 7);
  ASSERT_TRUE(fence.create_fencing_key({}));
  etcd::Fence repeated = fence;
  etcd::Fence late = fence;
  const auto read_value = [&] { return client.read_range({{"key"}}).key_values.at(0).value; };
  fence.write_txn(etcd::Txn().put("key", "first"));
  EXPECT_TRUE(repeated.try_write_txn(etcd::Txn().put("key", "repeated")));
  EXPECT_EQ(read_value(), "first");
  fence.write_txn(etcd::Txn().put("key", "second"));
  EXPECT_FALSE(late.try_write_txn(etcd::Txn().put("key", "late")));
  EXPECT_EQ(read_value(), "second");
}

TEST(EtcdFault, WatchDeliversAllUpdatesAfterHistoryCompaction) {
  const test::EtcdCluster etcd;
  TestMember member(make_etcd_options(etcd));
  TestMember lagging_member(make_etcd_options(etcd), false);
  member.acquire_all_shards();
  for (Generation n = 1; n <= 2; ++n) member.apply_update({.generation = n});
  compact_all_history(etcd);
  lagging_member.start_watching();
  EXPECT_EQ(lagging_member.wait_for_updates(2).size(), 2);
  const ClusterEvent resync_event = lagging_member.get_events().at(1);
  EXPECT_TRUE(resync_event.has_gap);
  EXPECT_EQ(get_min_prepared_index(resync_event.state), 2);
  member.apply_update({.generation = 3});
  EXPECT_EQ(lagging_member.wait_for_updates(3).size(), 3);
  EXPECT_FALSE(lagging_member.get_events().back().has_gap);
}

TEST(EtcdFault, UnreadableCatalogEntryEndsSession) {
  const test::EtcdCluster etcd;
  TestMember member(make_etcd_options(etcd));
  etcd::EtcdEndpoints endpoints(make_etcd_options(etcd));
  etcd::EtcdClient(endpoints).execute_txn(
      etcd::Txn().put(endpoints.keys.catalog + etcd::to_hex(1), "\xff"));
  EXPECT_TRUE(test::wait_until(
      [&] { return !member.is_session_live(member.get_store().get_session_id()); }));
  member.stop_renewing();
  EXPECT_FALSE(member.get_store().renew_session());
}

TEST(EtcdFault, SessionSurvivesFailureOfAnyOneNode) {
  // Short elections keep the session from expiring on a loaded machine.
  test::EtcdCluster etcd(
      {.node_count = 3, .flags = {"--heartbeat-interval=30", "--election-timeout=300"}});
  TestMember member(make_etcd_options(etcd));
  member.acquire_all_shards();
  CatalogLogIndex log_index = 0;
  for (std::size_t node = 0; node < 3; ++node) {
    const Time paused_at = now();
    etcd.pause_node(node);
    write_update_and_record(member, ++log_index);
    write_update_and_record(member, ++log_index);
    // A leader that resumes after a long pause may revoke every lease.
    now() - paused_at < kMemberSessionTtl * 2 / 3 ? etcd.resume_node(node)
                                                  : etcd.restart_node(node);
    etcd.wait_until_ready();
    // The node has now received the delayed writes that were sent to it.
    EXPECT_EQ(read_bucket_records(member.get_store()).at({1, "k"}).generation, log_index);
  }
  for (std::size_t node = 0; node < 3; ++node) {
    etcd.kill_node(node);
    write_update_and_record(member, ++log_index);
    etcd.restart_node(node);
    etcd.wait_until_ready();
  }
  member.stop_renewing();
  EXPECT_TRUE(test::wait_until([&] { return member.get_store().renew_session(); }));
  EXPECT_TRUE(std::ranges::none_of(member.get_events(), &ClusterEvent::has_gap));

  etcd.kill_node(1);
  etcd.kill_node(2);
  EXPECT_THAT([&] { member.get_store().commit(WriteBatch()); }, fails_with(etcd.get_url(2)));
  const auto renew = [&] { member.get_store().renew_session(); };
  EXPECT_TRUE(test::wait_until([&] { return testing::Value(renew, fails_with("no leader")); }));
}

TEST(EtcdFault, WriteOutcomeIsUnknownOnlyIfRequestWasSent) {
  test::EtcdCluster etcd;
  TestMember member(make_etcd_options(etcd));
  etcd.pause_node(0);
  EXPECT_THAT([&] { member.get_store().commit(WriteBatch()); },
              fails_with<StoreOutcomeUnknown>("timed out"));
  etcd.kill_node(0);
  EXPECT_THAT(
      [&] { member.get_store().commit(WriteBatch()); },
      testing::AllOf(fails_with("refused"), testing::Not(testing::Throws<StoreOutcomeUnknown>())));
  EXPECT_THAT([&] { TestMember other(make_etcd_options(etcd)); }, fails_with(etcd.get_url(0)));
}

TEST(EtcdFault, EtcdRollbackEndsSession) {
  test::EtcdCluster etcd;
  TestMember member(make_etcd_options(etcd));
  write_update_and_record(member, 1);
  const test::TempDir snapshot_directory;
  etcd.pause_node(0);
  std::filesystem::copy(etcd.get_data_directory(0), snapshot_directory.get_path(),
                        std::filesystem::copy_options::recursive);
  etcd.resume_node(0);
  for (CatalogLogIndex log_index = 2; log_index <= 5; ++log_index)
    write_update_and_record(member, log_index);
  member.stop_renewing();
  etcd.kill_node(0);
  std::filesystem::remove_all(etcd.get_data_directory(0));
  std::filesystem::rename(snapshot_directory.get_path(), etcd.get_data_directory(0));
  etcd.restart_node(0);
  etcd.wait_until_ready();
  EXPECT_THAT([&] { member.get_store().commit({.bucket_records = {{{1, "k"}, BucketRecord()}}}); },
              fails_with("ended"));
  EXPECT_FALSE(member.get_store().renew_session());
  EXPECT_EQ(
      read_bucket_records(TestMember(make_etcd_options(etcd)).get_store()).at({1, "k"}).generation,
      1);
}

TEST(EtcdFault, FullEtcdIsReported) {
  const test::EtcdCluster etcd({.flags = {"--quota-backend-bytes=200000"}});
  TestMember member(make_etcd_options(etcd));
  const auto fill = [&] {
    for (int n = 0; n < 1000; ++n)
      member.get_store().commit({.agents = {{1, make_random_bytes(100'000, n)}}});
  };
  EXPECT_THAT(fill, fails_with("space exceeded"));
}

TEST(EtcdFault, TlsRequiresValidCertificatesOnBothSides) {
  const test::EtcdCluster etcd({.tls = true});
  const EtcdOptions valid_options = make_etcd_options(etcd);
  TestMember member(valid_options);
  write_update_and_record(member, 1);
  const auto make_opener = [&](const auto& change) {
    EtcdOptions options = valid_options;
    change(options);
    return [options] { open_etcd_store(options, ""); };
  };
  EXPECT_THAT(make_opener([](EtcdOptions& options) { options.ca_file = options.cert_file; }),
              fails_with("TLS failed"));
  EXPECT_THAT(make_opener([](EtcdOptions& options) { options.cert_file = options.key_file = ""; }),
              fails_with("bad certificate"));
  EXPECT_THAT(make_opener([](EtcdOptions& options) { options.key_file = "/missing"; }),
              fails_with("/missing"));
}

TEST(EtcdFault, DisabledJsonGatewayIsReported) {
  const test::EtcdCluster etcd(
      {.flags = {"--enable-grpc-gateway=false"}, .gateway_available = false});
  EXPECT_THAT(
      [&] { open_etcd_store(make_etcd_options(etcd), ""); },
      testing::AllOf(fails_with("JSON gateway is off"), fails_with("--enable-grpc-gateway")));
}

TEST(EtcdFault, ServerCertificateWithoutClientAuthIsReported) {
  const test::EtcdCluster etcd(
      {.tls = true, .server_key_usage = "serverAuth", .gateway_available = false});
  EXPECT_THAT([&] { open_etcd_store(make_etcd_options(etcd), ""); }, fails_with("clientAuth"));
  const test::EtcdCluster fixed({.tls = true, .server_key_usage = "serverAuth,clientAuth"});
  EXPECT_TRUE(open_etcd_store(make_etcd_options(fixed), "")->renew_session());
}

TEST(EtcdFault, OnlyLeaseLongerThanRequestedLogsWarning) {
  const auto capture_grant_log = [](const test::EtcdCluster& etcd) {
    etcd::EtcdEndpoints endpoints(make_etcd_options(etcd));
    etcd::EtcdClient client(endpoints);
    testing::internal::CaptureStderr();
    EXPECT_NO_THROW(etcd::grant_etcd_lease(client, 7));
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_EQ(capture_grant_log(test::EtcdCluster()), "");
  const test::EtcdCluster slow({.flags = {"--election-timeout=2100"}});
  const auto warning = testing::HasSubstr("a lease of 4 s where 3 s was requested");
  EXPECT_THAT(capture_grant_log(slow), warning);
  EXPECT_THAT(capture_grant_log(slow), warning)
      << "as for a retry, which finds that the lease exists";
}

TEST(EtcdErrors, ErrorFormatOfEveryReleaseIsParsed) {
  const std::string message = "etcdserver: mvcc: required revision has been compacted";
  for (const char* format :
       {R"({{"error":"{0}","message":"{0}","code":11}})",                     // Up to 3.5.
        R"({{"error":{{"grpc_code":11,"http_code":400,"message":"{0}"}}}})",  // In their streams.
        R"({{"code":11, "message":"{0}"}})",                                  // From 3.6 on.
        R"({{"code":11, "message":"{0}", "details":[]}})",
        R"({{"error":{{"code":11, "message":"{0}"}}}})"}) {
    SCOPED_TRACE(format);
    const etcd::EtcdResponse compacted =
        etcd::parse_response(std::vformat(format, std::make_format_args(message)));
    EXPECT_TRUE(compacted.compacted);
    EXPECT_EQ(compacted.error, '"' + message + '"');
    const etcd::EtcdResponse other =
        etcd::parse_response(std::vformat(format, std::make_format_args("no leader")));
    EXPECT_FALSE(other.compacted);
    EXPECT_EQ(other.error, R"("no leader")");
  }
}

TEST(EtcdErrors, OnlyUnavailableFromGatewayIsTransportFailure) {
  const auto is_transport_failure = [](int code, std::string_view message) {
    return etcd::parse_response(std::format(R"({{"code":{},"message":"{}"}})", code, message))
        .transport_failed;
  };
  EXPECT_TRUE(is_transport_failure(14, "connection closed"));
  EXPECT_TRUE(is_transport_failure(14, "use of closed network connection"));
  EXPECT_FALSE(is_transport_failure(14, "etcdserver: no leader"));
  EXPECT_FALSE(is_transport_failure(4, "context deadline exceeded"));
}

bool is_compacted(etcd::EtcdClient& client, etcd::EtcdRevision revision) {
  try {
    client.read_range({{"any"}, revision});
    return false;
  } catch (const etcd::CompactedError&) {
    return true;
  }
}

TEST(EtcdCompaction, FirstCompactionRetainsFiveMinutes) {
  etcd::CompactionPolicy policy;
  const auto add_sample = [&](etcd::EtcdRevision second) {
    return policy.record_sample({Time(1h + second * 1s), 1000 + second}, 1);
  };
  for (int second = 0; second <= 330; ++second)
    ASSERT_EQ(add_sample(second), std::nullopt) << second;
  EXPECT_EQ(add_sample(331), 1030);
  EXPECT_EQ(add_sample(332), 1031) << "compaction stays due until it is recorded";
}

TEST(EtcdCompaction, NewSessionCompactsOnlyExpiredHistory) {
  const test::EtcdCluster etcd;
  etcd::EtcdEndpoints endpoints(make_etcd_options(etcd));
  etcd::EtcdClient client(endpoints);
  for (int count = 0; count < 5; ++count)
    client.execute_txn(etcd::Txn().put("another/program", ""));
  // Writes the clock of one session per minute, and returns its revision.
  const auto put_clock = [&](int minute) {
    const std::string key = endpoints.keys.clocks + etcd::to_hex(minute);
    return client.execute_txn(etcd::Txn().put(key, etcd::encode_clock(Time(minute * 1min))))
        .revision;
  };
  std::vector<etcd::EtcdRevision> revisions;
  const auto start_session_at = [&](std::size_t minute) {
    while (revisions.size() <= minute)
      revisions.push_back(put_clock(static_cast<int>(revisions.size())));
    etcd::Compactor().compact_if_due(client, 1);
  };
  start_session_at(5);
  EXPECT_EQ(etcd.count_requests(0, "Compact"), 0);
  for (const std::size_t minute : {9, 30}) {
    start_session_at(minute);
    EXPECT_TRUE(is_compacted(client, revisions[minute - 7])) << minute;
    EXPECT_FALSE(is_compacted(client, revisions[minute - 6])) << minute;
  }
}

TEST(EtcdCompaction, StoreCompactsHistoryOfEarlierSession) {
  const test::EtcdCluster etcd;
  etcd::EtcdEndpoints endpoints(make_etcd_options(etcd));
  etcd::EtcdClient client(endpoints);
  open_etcd_store(make_etcd_options(etcd), "")->end_session();
  etcd::Txn advance_clocks;
  const etcd::EtcdRevision expired = client.scan_range(
      {etcd::make_prefix_range(endpoints.keys.clocks)}, [&](const etcd::KeyValue& key_value) {
        advance_clocks.put(key_value.key,
                           etcd::encode_clock(etcd::decode_clock(key_value.value) + 10min));
      });
  const etcd::EtcdRevision recent = client.execute_txn(advance_clocks).revision;
  const TestMember member(make_etcd_options(etcd));
  EXPECT_TRUE(test::wait_until([&] { return is_compacted(client, expired - 1); }));
  EXPECT_FALSE(is_compacted(client, recent));
}

TEST(EtcdCompaction, FailedCompactionIsRetriedWithBackoff) {
  const test::EtcdCluster etcd;
  etcd::EtcdEndpoints endpoints(make_etcd_options(etcd));
  etcd::EtcdClient client(endpoints);
  etcd::Compactor compactor;
  endpoints.latest_revision = 1'000'000;  // etcd rejects a compaction to a future revision.
  compactor.compact_if_due(client, 1);
  endpoints.written_bytes += 2 * etcd::CompactionPolicy::kMaxHistoryBytes;
  const auto compact = [&] { compactor.compact_if_due(client, 1); };
  const Time start = now();
  EXPECT_THAT(compact, fails_with("future revision"));
  EXPECT_EQ(etcd.count_requests(0, "Compact"), 1);
  EXPECT_TRUE(
      test::wait_until([&] { return testing::Value(compact, fails_with("cannot compact")); }));
  EXPECT_GE(now() - start, etcd::Compactor::kMinRetryDelay);
  EXPECT_EQ(etcd.count_requests(0, "Compact"), 2);
}

}  // namespace
}  // namespace allot::coordinator
