#include <absl/strings/str_split.h>

#include <format>
#include <future>

#include "tests/e2e/coordinator_fixture.h"
#include "tests/support/cluster_deployment.h"

// Cluster startup, membership changes, catalog updates, and migration from and to SQLite.
namespace allot::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

const Json kWeeklyBudget{{"limit", 10}, {"per", "7d"}, {"per_key", true}, {"on_outage", "deny"}};

// Calls `action` for all coordinators concurrently, and returns the results.
std::vector<int> run_at_each_coordinator(const ClusterDeployment& cluster,
                                         const std::function<int(const Server&)>& action) {
  std::vector<std::future<int>> calls;
  calls.reserve(cluster.coordinators.size());
  for (const Server& coordinator : cluster.coordinators)
    calls.push_back(std::async(std::launch::async, action, std::cref(coordinator)));
  std::vector<int> results(calls.size());
  std::ranges::transform(calls, results.begin(), [](auto& call) { return call.get(); });
  return results;
}

std::string expect_allotctl_success(const Server& coordinator, StringList arguments) {
  const CommandResult result = run_allotctl(coordinator.get_url(), std::move(arguments));
  EXPECT_EQ(result.status, 0) << result.output;
  return result.output;
}

TEST(ClusterTest, NewMemberAcquiresShardsAndAgentSurvivesSeedCrash) {
  ClusterDeployment cluster({.coordinator_count = 2});
  MemberServer& first = cluster.coordinators[0];
  const AgentServer& agent = cluster.add_agent({}, first.get_url());
  cluster.put_budget("weekly", kWeeklyBudget);
  const StringList keys = make_queries_across_shards("weekly", 64);
  ASSERT_TRUE(cluster.wait_for_links());
  ASSERT_EQ(agent.count_allowed_queries(keys, 4), 64);

  MemberServer& new_member = cluster.add_coordinator();
  new_member.start();
  ASSERT_TRUE(cluster.wait_for_balance() && cluster.wait_for_links());
  EXPECT_EQ(agent.count_allowed_queries(keys, 7), 0);
  EXPECT_EQ(agent.count_allowed_queries(keys, 3), 64);
  EXPECT_GE(new_member.read_metric("allot_lease_requests_total"), 21);

  first.stop(SIGKILL);
  // The update blocks until the failover completes.
  upload_budget(new_member, "later", kWeeklyBudget);
  ASSERT_TRUE(cluster.wait_for_takeover(first) && cluster.wait_for_links());
  EXPECT_EQ(agent.count_allowed_queries(make_queries_across_shards("later", 64)), 64);
  EXPECT_EQ(agent.count_allowed_queries(keys, 4), 0);
}

TEST(ClusterTest, ConcurrentUpdatesReachEveryCoordinator) {
  const ClusterDeployment cluster({.etcd = {.node_count = 3}, .agent_count = 2});
  run_at_each_coordinator(cluster, [&](const Server& coordinator) {
    for (int n = 0; n < 8; ++n) {
      const std::string name = std::format("b{}-{}", coordinator.port, n);
      upload_budget(coordinator, name, kWeeklyBudget);
      for (const AgentServer& agent : cluster.agents)
        EXPECT_EQ(agent.count_allowed_queries(make_queries_across_shards(name, 4)), 4) << name;
      for (const Server& other : cluster.coordinators)
        EXPECT_EQ(other.get("/v1/budgets/" + name).status, 200) << name;
    }
    return 0;
  });

  cluster.put_budget("contested", {{"limit", 1}});
  for (int iteration = 0; iteration < 8; ++iteration) {
    const std::string etag =
        cluster.coordinators[iteration % 3].get("/v1/budgets/contested").get_header("etag");
    const auto replace = [&](const Server& coordinator) {
      const Json budget{{"limit", coordinator.port}, {"burst", iteration + 1}};
      return coordinator
          .send_request("PUT", "/v1/budgets/contested", budget.dump(), {{"If-Match", etag}})
          .status;
    };
    const std::vector<int> statuses = run_at_each_coordinator(cluster, replace);
    ASSERT_THAT(statuses, testing::UnorderedElementsAre(200, 412, 412));
    const int winner =
        cluster.coordinators[std::ranges::find(statuses, 200) - statuses.begin()].port;
    for (const Server& coordinator : cluster.coordinators)
      EXPECT_EQ(coordinator.get("/v1/budgets/contested").parse_json()["limit"], winner);
  }
}

TEST(ClusterTest, ConcurrentStartupCreatesFileBudgetsOnce) {
  ClusterDeployment cluster({.coordinator_count = 0});
  const Json file{{"budgets", {{"weekly", kWeeklyBudget}, {"edited", {{"limit", 1}}}}}};
  for (int n = 0; n < 3; ++n)
    cluster.add_coordinator(
        {"--budgets", cluster.directory.write_file("budgets.json", file.dump())});
  cluster.start_coordinators();
  const auto count_creations = [](const Server& coordinator) {
    EXPECT_EQ(coordinator.get("/v1/budgets/weekly").status, 200);
    return !coordinator.read_log().contains("created 2 of the 2") ? 0 : 1;
  };
  EXPECT_THAT(run_at_each_coordinator(cluster, count_creations),
              testing::UnorderedElementsAre(1, 0, 0));

  cluster.put_budget("edited", {{"limit", 2}});
  MemberServer& restarted = cluster.coordinators[1];
  ASSERT_EQ(restarted.stop(), 0);
  EXPECT_EQ(restarted.start().get("/v1/budgets/edited").parse_json()["limit"], 2);
}

TEST(ClusterTest, BackupMigratesBetweenSqliteAndEtcdWithoutLoss) {
  ClusterDeployment cluster({.coordinator_count = 0});
  const StringList agent_flags{"--data", cluster.directory.get_path("agent")};
  StandaloneDeployment standalone(1, agent_flags);
  const std::string backup = standalone.directory.get_path("backup");
  const StringList kinds{"token_bucket", "sliding_window", "sliding_log"};
  // Verifies that each key has at most `remaining` tokens, and then spends `cost`.
  const auto spend_tokens = [&](const AgentServer& agent, int cost, int remaining) {
    for (const std::string& kind : kinds) {
      const StringList keys = make_queries_across_shards(kind, 16);
      EXPECT_EQ(agent.count_allowed_queries(keys, remaining + 1), 0) << kind;
      EXPECT_EQ(agent.count_allowed_queries(keys, cost), 16) << kind;
    }
  };
  for (const std::string& kind : kinds) {
    Json budget = kWeeklyBudget;
    budget.update({{"kind", kind}, {"per", "366d"}});
    standalone.put_budget(kind, budget);
    expect_allotctl_success(standalone.coordinator, {"override", kind, "vip", "50/day"});
  }
  spend_tokens(standalone.agents[0], 3, 10);
  const std::string exported = expect_allotctl_success(standalone.coordinator, {"export"});
  ASSERT_EQ(standalone.agents[0].stop(), 0);
  ASSERT_EQ(standalone.coordinator.stop(), 0);
  expect_allotctl_success(standalone.coordinator.start(), {"backup", backup});
  ASSERT_EQ(standalone.coordinator.stop(), 0);

  cluster.add_coordinator({"--restore", backup}).start();
  for (int n = 0; n < 2; ++n) cluster.add_coordinator().start();
  ASSERT_TRUE(cluster.wait_for_balance());
  EXPECT_EQ(expect_allotctl_success(cluster.coordinators[2], {"export"}), exported);
  AgentServer& agent = cluster.add_agent(agent_flags);
  ASSERT_TRUE(cluster.wait_for_links());
  spend_tokens(agent, 3, 7);
  ASSERT_EQ(agent.stop(), 0);
  for (MemberServer& coordinator : cluster.coordinators) ASSERT_EQ(coordinator.stop(), 0);
  EXPECT_THROW(cluster.coordinators[0].start(), std::runtime_error);
  EXPECT_THAT(cluster.coordinators[0].read_log(), HasSubstr("already exists"));
  expect_allotctl_success(cluster.coordinators[1].start(), {"backup", backup});

  standalone.coordinator.flags = {"--data", standalone.directory.get_path("again"), "--restore",
                                  backup};
  EXPECT_EQ(expect_allotctl_success(standalone.coordinator.start(), {"export"}), exported);
  spend_tokens(standalone.add_agent(agent_flags), 4, 4);
}

TEST(ClusterTest, EtcdDataLossCausesOutage) {
  ClusterDeployment cluster({.coordinator_count = 2, .agent_count = 1});
  cluster.put_budget("weekly", kWeeklyBudget);
  cluster.etcd.call_gateway(0, "kv/deleterange", R"({"key": "AA==", "range_end": "AA=="})");
  EXPECT_TRUE(
      cluster.coordinators[0].wait_for_log("or restart to begin an empty one; trying again"));
  EXPECT_EQ(cluster.coordinators[0].get("/readyz").status, 503);
  EXPECT_TRUE(cluster.agents[0].check("budget=weekly&key=k").parse_json().value("degraded", false));

  // A restart creates an empty store, which neither the agent nor the other coordinator accepts.
  const MemberServer& survivor = cluster.coordinators[0];
  MemberServer& restarted = cluster.coordinators[1];
  const AgentServer& agent = cluster.agents[0];
  restarted.stop(SIGKILL);
  restarted.start();
  EXPECT_TRUE(survivor.wait_for_log("`allotctl adopt` at one of its coordinators"));
  EXPECT_EQ(survivor.get("/readyz").status, 503);
  EXPECT_EQ(survivor.get("/v1/budgets/weekly").status, 200);
  EXPECT_EQ(restarted.read_metric("allot_coordinators"), 1);
  EXPECT_TRUE(agent.wait_for_metric("allot_store_mismatch", 1));
  EXPECT_EQ(agent.check("budget=weekly&key=k").parse_json().value("reason", ""), "outage");
  EXPECT_EQ(restarted.read_metric("allot_agents"), 0);

  expect_allotctl_success(restarted, {"adopt"});
  ASSERT_TRUE(cluster.wait_for_balance() && cluster.wait_for_links());
  EXPECT_EQ(agent.check("budget=weekly&key=k").status, 404);
  EXPECT_TRUE(agent.wait_for_metric("allot_store_mismatch", 0));
}

TEST(ClusterTest, CoordinatorWithDuplicateUrlDoesNotJoin) {
  ClusterDeployment cluster({.coordinator_count = 1, .agent_count = 1});
  MemberServer& first = cluster.coordinators[0];
  MemberServer& second = cluster.add_coordinator({"--advertise", first.get_url()});
  second.start("/healthz");
  ASSERT_TRUE(second.wait_for_log("another server answers there"));
  const ApiReply readiness = second.get("/readyz");
  EXPECT_EQ(readiness.status, 503);
  EXPECT_THAT(readiness.body, AllOf(HasSubstr("--advertise"), HasSubstr("another server")));
  cluster.put_budget("weekly", kWeeklyBudget);
  EXPECT_EQ(cluster.agents[0].count_allowed_queries(make_queries_across_shards("weekly", 64)), 64);

  ASSERT_EQ(first.stop(), 0);
  EXPECT_TRUE(second.wait_for_log("the request to it fails"));
  EXPECT_THAT(second.read_log(), testing::Not(HasSubstr("connected to etcd")));
  second.get_process().send_signal(SIGHUP);
  EXPECT_TRUE(second.wait_for_log("reloaded"));
  EXPECT_EQ(second.stop(), 0);
}

TEST(ClusterTest, CoordinatorJoinsOnceItsUrlBecomesReachable) {
  ClusterDeployment cluster({.coordinator_count = 0, .use_proxies = true});
  MemberServer& coordinator = cluster.add_coordinator();
  coordinator.block_agent_traffic();
  coordinator.start("/healthz");
  ASSERT_TRUE(coordinator.wait_for_log("the request to it fails"));
  EXPECT_EQ(coordinator.get("/readyz").status, 503);
  coordinator.unblock_traffic();
  EXPECT_TRUE(cluster.wait_for_balance());
}

TEST(ClusterTest, AdvertisedUrlIsVerifiedWithoutCertificateIssuer) {
  ClusterDeployment cluster({.coordinator_count = 0});
  const Certificate issuer = make_certificate(cluster.directory, "issuer", "DNS:issuer.invalid");
  const Certificate leaf{cluster.directory.get_path("leaf.crt"),
                         cluster.directory.get_path("leaf.key")};
  const CommandResult signing =
      run_command({"openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=leaf",
                   "-addext", "subjectAltName=IP:127.0.0.1", "-CA", issuer.cert_file, "-CAkey",
                   issuer.key_file, "-out", leaf.cert_file, "-keyout", leaf.key_file});
  ASSERT_EQ(signing.status, 0) << signing.output;
  const StringList tls_flags{"--tls-cert", leaf.cert_file, "--tls-key", leaf.key_file};
  MemberServer& coordinator = cluster.add_coordinator(tls_flags);
  coordinator.ca_file = issuer.cert_file;
  coordinator.start();
  EXPECT_TRUE(cluster.wait_for_balance());

  MemberServer& misnamed = cluster.add_coordinator(tls_flags);
  misnamed.flags.insert(misnamed.flags.end(),
                        {"--advertise", std::format("https://localhost:{}", misnamed.port)});
  misnamed.spawn_process();
  EXPECT_TRUE(misnamed.wait_for_log("TLS failed"));
}

TEST(ClusterTest, TokensAndTlsProtectEveryConnection) {
  TempDir directory;
  const Certificate certificate = make_certificate(directory, "coordinator", "IP:127.0.0.1");
  const std::string admin = "admin-0123456789abcdef";
  const std::string agents = directory.write_file("agents", "agent-0123456789abcdef");
  ClusterDeployment cluster(
      {.etcd = {.tls = true},
       .coordinator_count = 0,
       .coordinator_flags = {"--tls-cert", certificate.cert_file, "--tls-key", certificate.key_file,
                             "--admin-token-file", directory.write_file("admin", admin),
                             "--agent-token-file", agents},
       .agent_flags = {"--ca-file", certificate.cert_file, "--token-file", agents}});
  for (int n = 0; n < 3; ++n) cluster.add_coordinator().ca_file = certificate.cert_file;
  cluster.start_coordinators();
  for (MemberServer& coordinator : cluster.coordinators) {
    EXPECT_EQ(coordinator.get("/v1/budgets").status, 401);
    coordinator.token = admin;
  }
  ASSERT_TRUE(cluster.wait_for_balance());
  cluster.put_budget("weekly", kWeeklyBudget);
  const AgentServer& agent = cluster.add_agent({}, cluster.coordinators[0].get_url());
  ASSERT_TRUE(cluster.wait_for_links());
  EXPECT_EQ(agent.count_allowed_queries(make_queries_across_shards("weekly", 64), 10), 64);

  const CommandResult anonymous =
      run_command({get_program_path("allot-coordinator"), "--listen", "127.0.0.1:0", "--etcd",
                   cluster.etcd.get_urls(), "--etcd-ca-file", cluster.etcd.get_ca_file()});
  EXPECT_EQ(anonymous.status, 1);
  EXPECT_THAT(anonymous.output, HasSubstr("certificate"));
}

TEST(ClusterTest, ConflictingFlagsAreRejected) {
  const std::string unused_address = std::format("127.0.0.1:{}", allocate_port());
  const std::string etcd = "--etcd http://" + unused_address;
  const std::map<std::string, std::string> cases{
      {etcd, unused_address},
      {etcd + " --data store", "--data is not used with --etcd"},
      {etcd + " --etcd-cert cert", "--etcd-cert and --etcd-key"},
      {etcd + " --advertise http://0.0.0.0:7400", "--advertise"},
      {etcd + " --advertise nonsense", "--advertise"},
      {etcd + " --etcd-ca-file missing", "https"},
      {"--etcd https://" + unused_address + " --etcd-ca-file missing", "missing"},
      {"--etcd ftp://" + unused_address, "--etcd"},
      {"--advertise http://" + unused_address, "need --etcd"},
      {"--etcd-prefix /other/", "need --etcd"},
  };
  for (const auto& [flags, expected_error] : cases) {
    StringList command = absl::StrSplit(flags, ' ');
    command.insert(command.begin(),
                   {get_program_path("allot-coordinator"), "--listen", "127.0.0.1:0"});
    const CommandResult result = run_command(command);
    EXPECT_GT(result.status, 0) << flags;
    EXPECT_THAT(result.output, HasSubstr(expected_error)) << flags;
  }
}

}  // namespace
}  // namespace allot::test
