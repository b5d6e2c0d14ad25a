// The API and allotctl on a cluster, where each coordinator has the usage of only its own shards.
#include <gmock/gmock.h>

#include <format>

#include "tests/support/cluster_deployment.h"

namespace allot::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr int kUsedKeyCount = 30;
constexpr int kSharedSpentTokens = 6;
const Json kPerKeyBudget{
    {"limit", 100}, {"per", "366d"}, {"per_key", true}, {"enforcement", "exact"}};
const Json kSharedBudget{{"limit", 100}, {"per", "366d"}, {"enforcement", "exact"}};

// Not UTF-8, so that a key must reach its owner exactly.
std::string make_key(int n) { return std::format("k%FF%26{}", n); }
std::string make_usage_path(int n) { return "/v1/budgets/keyed/usage?key=" + make_key(n); }

// Key n spends n tokens, and the last three keys are denied once each.
void spend_tokens(ClusterDeployment& cluster) {
  cluster.put_budget("keyed", kPerKeyBudget);
  cluster.put_budget("shared", kSharedBudget);
  int check_count = 0;
  const auto check = [&](const std::string& query) {
    return cluster.agents[check_count++ % cluster.agents.size()].check(query).status;
  };
  for (int n = 1; n <= kUsedKeyCount; ++n) {
    ASSERT_EQ(check(std::format("budget=keyed&key={}&cost={}", make_key(n), n)), 200);
    ASSERT_EQ(n <= kUsedKeyCount - 3 ? 429 : check("budget=keyed&cost=99&key=" + make_key(n)), 429);
  }
  for (int n = 0; n < kSharedSpentTokens; ++n) ASSERT_EQ(check("budget=shared"), 200);
}

// Polls `target` until a reply is not partial and satisfies `condition`. Returns the last reply.
Json wait_for_complete_reply(const ApiClient& server, const std::string& target,
                             const std::function<bool(const Json&)>& condition) {
  Json reply;
  EXPECT_TRUE(wait_until([&] {
    reply = server.get(target).parse_json();
    return !reply.contains("partial") && condition(reply);
  })) << target
      << ' ' << reply;
  return reply;
}

void expect_usage_of_every_key(const ApiClient& server) {
  for (int n = 1; n <= kUsedKeyCount; ++n)
    wait_for_complete_reply(server, make_usage_path(n),
                            [&](const Json& usage) { return usage.at("used") == n; });
}

// Returns the `detail` fields of the 503 replies.
std::string expect_correct_usage_or_503(const ApiClient& server, int keys = kUsedKeyCount) {
  std::string details;
  for (int n = 1; n <= keys; ++n) {
    const ApiReply reply = server.get(make_usage_path(n));
    if (reply.status == 503) {
      details += reply.parse_json().value("detail", "") + '\n';
    } else {
      EXPECT_EQ(reply.parse_json().value("used", -1), n) << reply.body;
    }
  }
  return details;
}

std::string read_gaps(const ApiClient& server) {
  return server.get("/v1/overview").parse_json().value("gaps", Json()).dump();
}

void expect_cluster_totals(const Server& server) {
  expect_usage_of_every_key(server);
  wait_for_complete_reply(server, "/v1/budgets/shared/usage", [](const Json& usage) {
    return usage.at("used") == kSharedSpentTokens &&
           usage.at("counts").at("allowed") == kSharedSpentTokens;
  });
  Json keys = wait_for_complete_reply(server, "/v1/budgets/keyed/usage", [](const Json& usage) {
    return usage.at("counts").at("allowed") == kUsedKeyCount &&
           usage.at("most_refused").size() == 3;
  });
  EXPECT_EQ(keys["live_keys"], kUsedKeyCount);
  EXPECT_EQ(keys["keys"].size(), 20);
  EXPECT_EQ(keys["keys"][0]["key_escaped"], "k%FF&30");
  Json overview = wait_for_complete_reply(server, "/v1/overview", [](const Json& reply) {
    return reply.at("budgets").at(0).at("counts").at("refused") == 3;
  });
  EXPECT_EQ(overview["agents"], 3);
  EXPECT_EQ(overview["budgets"][0]["live_keys"], kUsedKeyCount);
  EXPECT_EQ(overview["budgets"][1]["counts"]["allowed"], kSharedSpentTokens);
}

TEST(ClusterApiTest, EveryCoordinatorReportsClusterTotals) {
  ClusterDeployment cluster({.agent_count = 3});
  ASSERT_NO_FATAL_FAILURE(spend_tokens(cluster));
  // These come first, because a key with a single denial leaves `most_refused` within 30 s.
  for (const MemberServer& server : cluster.coordinators) expect_cluster_totals(server);
  double owned_shard_count = 0;
  for (const MemberServer& server : cluster.coordinators) {
    const Json list = server.get("/v1/coordinators").parse_json();
    EXPECT_THAT(
        list.at("coordinators"),
        AllOf(testing::SizeIs(3), testing::Contains(Json{{"url", server.get_url()},
                                                         {"shards", server.read_shard_count()},
                                                         {"self", true}})));
    EXPECT_EQ(list.at("unowned_shards"), 0);
    EXPECT_EQ(server.read_metric("allot_coordinators"), 3);
    EXPECT_EQ(server.read_metric("allot_store_in_touch"), 1);
    owned_shard_count += server.read_metric("allot_shards_owned");
    EXPECT_THAT(run_allotctl(server.get_url(), {"top", "--interval", "100ms"}).output,
                HasSubstr("k\\xff&30"));
    EXPECT_EQ(server.get("/v1/budgets/keyed/usage?key=a&tier=none").status, 400);
    const Json partial_result =
        server.send_request("GET", "/v1/overview", "", {{"Allot-Part", "1"}}).parse_json();
    EXPECT_LT(partial_result.at("view").at("budgets").at(0).at("live_keys"), kUsedKeyCount)
        << "a partial request was forwarded";
  }
  EXPECT_EQ(owned_shard_count, 64);
}

TEST(ClusterApiTest, ApplyFindsUsageAndOverrideSourcesAtEveryCoordinator) {
  ClusterDeployment cluster({.coordinator_count = 2, .agent_count = 1});
  const auto apply_at = [&](std::size_t index, const Json& budgets, const std::string& query = "") {
    return cluster.coordinators[index].send_request("POST", "/v1/apply?prune=true" + query,
                                                    Json{{"budgets", budgets}}.dump());
  };
  Json with_override = kPerKeyBudget;
  with_override["overrides"]["mistake"] = {{"unlimited", true}};
  ASSERT_EQ(apply_at(0, {{"keyed", with_override}, {"idle", kPerKeyBudget}}).status, 200);
  cluster.put_budget("keyed/overrides/billing", {{"limit", 9}});
  ASSERT_EQ(cluster.agents[0].check_with_retry("budget=keyed&key=a&cost=7").status, 200);
  // Only one of them has the bucket.
  for (const std::size_t index : {0U, 1U}) {
    const ApiReply reply = apply_at(index, Json::object());
    EXPECT_EQ(reply.status, 409);
    EXPECT_THAT(reply.body, HasSubstr("deleting the budget keyed discards recorded usage (7 used"));
    EXPECT_THAT(apply_at(index, Json::object(), "&dry_run=true").parse_json().at("discards"),
                testing::SizeIs(1));
  }
  const Json result = apply_at(1, {{"keyed", kPerKeyBudget}}).parse_json();
  EXPECT_EQ(result.value("deleted", 0), 1) << result;
  EXPECT_EQ(cluster.coordinators[0].get("/v1/budgets/keyed/overrides").parse_json().at("overrides"),
            Json::parse(R"([{"key": "billing", "limit": 9}])"));
}

TEST(ClusterApiTest, ApplyNeedsForceWhileUsageIsUnknown) {
  ClusterDeployment cluster({.coordinator_count = 1});
  const std::string token = "the-admin-token-of-the-test";
  MemberServer& other =
      cluster.add_coordinator({"--admin-token-file", cluster.directory.write_file("admin", token)});
  other.token = token;
  other.start();
  ASSERT_TRUE(cluster.wait_for_balance());
  cluster.put_budget("keyed", kPerKeyBudget);
  const MemberServer& queried = cluster.coordinators[0];
  const ApiReply reply = queried.send_request("POST", "/v1/apply?prune=true", "budgets: {}");
  EXPECT_EQ(reply.status, 503);
  EXPECT_THAT(reply.body, AllOf(HasSubstr("32 of the 64 shards"), HasSubstr("answered 401")));
  EXPECT_EQ(queried.send_request("POST", "/v1/apply?prune=true&force=true", "budgets: {}").status,
            200);
}

TEST(ClusterApiTest, UsageStaysCorrectDuringShardMigration) {
  ClusterDeployment cluster({.coordinator_count = 2, .agent_count = 1});
  ASSERT_NO_FATAL_FAILURE(spend_tokens(cluster));
  const MemberServer& queried = cluster.coordinators[0];
  const auto poll_until_shard_count = [&](int shards) {
    return wait_until([&] {
      expect_correct_usage_or_503(queried);
      return queried.read_shard_count() == shards;
    });
  };
  cluster.coordinators[1].get_process().send_signal(SIGTERM);
  ASSERT_TRUE(poll_until_shard_count(64));
  cluster.add_coordinator().spawn_process();
  ASSERT_TRUE(poll_until_shard_count(32));
  expect_usage_of_every_key(queried);
  wait_for_complete_reply(queried, "/v1/budgets/keyed/usage",
                          [](const Json& usage) { return usage.at("live_keys") == kUsedKeyCount; });
}

TEST(ClusterApiTest, UnreachableShardsAreReportedAsPartial) {
  ClusterDeployment cluster({.coordinator_count = 2, .agent_count = 1, .use_proxies = true});
  ASSERT_NO_FATAL_FAILURE(spend_tokens(cluster));
  MemberServer& queried = cluster.coordinators[0];
  MemberServer& other = cluster.coordinators[1];
  const Json basis = wait_for_complete_reply(queried, "/v1/overview", [](const Json&) {
                       return true;
                     }).at("basis");

  other.block_agent_traffic();
  EXPECT_TRUE(
      wait_until([&] { return queried.get("/v1/overview").parse_json().at("partial") == true; }));
  EXPECT_NE(queried.get("/v1/overview").parse_json().at("basis"), basis);
  EXPECT_THAT(expect_correct_usage_or_503(queried, 6),
              HasSubstr(other.get_advertised_url() + " did not answer"));
  EXPECT_THAT(run_allotctl(queried.get_url(), {"usage", "keyed"}).output,
              HasSubstr("figures are partial"));
  EXPECT_EQ(run_allotctl(queried.get_url(), {"top", "--interval", "100ms"}).status, 0);
  other.unblock_traffic();
  expect_usage_of_every_key(queried);

  queried.block_etcd_traffic();
  ASSERT_TRUE(wait_until([&] { return queried.read_metric("allot_store_in_touch") == 0; }));
  for (int n = 1; n <= kUsedKeyCount; ++n)
    EXPECT_THAT(queried.get(make_usage_path(n)).body, HasSubstr("disconnected from etcd"));
  EXPECT_EQ(queried.read_metric("allot_shards_owned"), 0);
  EXPECT_THAT(run_allotctl(queried.get_url(), {"coordinators"}).output,
              HasSubstr("may be outdated"));
  EXPECT_EQ(run_allotctl(queried.get_url() + ',' + other.get_url(), {"set", "later", "1/s"}).status,
            0);
  wait_for_complete_reply(queried, "/v1/budgets/keyed/usage",
                          [](const Json& usage) { return usage.at("live_keys") == kUsedKeyCount; });
}

TEST(ClusterApiTest, PausedCoordinatorDoesNotBlockQueriesOrBackup) {
  ClusterDeployment cluster({.coordinator_count = 2, .agent_count = 1});
  ASSERT_NO_FATAL_FAILURE(spend_tokens(cluster));
  MemberServer& paused = cluster.coordinators[0];
  const MemberServer& other = cluster.coordinators[1];
  paused.get_process().send_signal(SIGSTOP);
  EXPECT_THAT(read_gaps(other), HasSubstr("shards are left out"));
  const std::string file = cluster.directory.get_path("backup");
  const CommandResult backup =
      run_allotctl(paused.get_url() + ',' + other.get_url(), {"backup", file});
  ASSERT_EQ(backup.status, 0) << backup.output;

  Server restored("allot-coordinator",
                  {"--data", cluster.directory.get_path("data"), "--restore", file});
  restored.start();
  for (int n = 1; n <= kUsedKeyCount; ++n)
    EXPECT_GE(restored.get(make_usage_path(n)).parse_json().at("used"), n);
  EXPECT_THAT(run_allotctl(restored.get_url(), {"coordinators"}).output,
              testing::ContainsRegex(restored.get_url() + " +64 +yes"));
}

TEST(ClusterApiTest, TokenIsForwardedOnlyToVerifiedCoordinator) {
  ClusterDeployment cluster({.coordinator_count = 0});
  const Certificate trusted = make_certificate(cluster.directory, "good", "IP:127.0.0.1");
  const Certificate untrusted = make_certificate(cluster.directory, "strange", "IP:127.0.0.1");
  const std::string tokens = cluster.directory.write_file("read", "the-read-token-of-the-test\n");
  const auto start_coordinator = [&](const Certificate* certificate) -> MemberServer& {
    StringList flags{"--read-token-file", tokens, "--ca-file", trusted.cert_file};
    if (certificate != nullptr)
      flags.insert(flags.end(),
                   {"--tls-cert", certificate->cert_file, "--tls-key", certificate->key_file});
    MemberServer& server = cluster.add_coordinator(flags);
    server.ca_file = certificate != nullptr ? certificate->cert_file : "";
    server.token = "the-read-token-of-the-test";
    server.start();
    return server;
  };
  const MemberServer& queried = start_coordinator(&trusted);
  start_coordinator(&trusted);
  ASSERT_TRUE(cluster.wait_for_balance());
  wait_for_complete_reply(queried, "/v1/overview",
                          [](const Json& reply) { return reply.contains("basis"); });

  const auto wait_for_gap = [&](const std::string& text) {
    return wait_until([&] { return read_gaps(queried).contains(text); });
  };
  start_coordinator(&untrusted);
  EXPECT_TRUE(wait_for_gap("certificate")) << read_gaps(queried);
  EXPECT_TRUE(
      wait_for_gap(start_coordinator(nullptr).get_url() + " did not answer: its URL is not https"));
}

TEST(ClusterApiTest, DataVariableFailsStartupOnlyIfStoreExists) {
  ClusterDeployment cluster({.coordinator_count = 0});
  MemberServer& member = cluster.add_coordinator();
  member.environment = {"ALLOT_DATA=" + cluster.directory.get_path("data")};
  EXPECT_EQ(member.start().stop(), 0);
  Server("allot-coordinator", {"--data", cluster.directory.get_path("data")}).start().stop();
  const CommandResult failure = run_command({get_program_path("allot-coordinator"), "--listen",
                                             "127.0.0.1:0", "--etcd", cluster.etcd.get_urls()},
                                            member.environment);
  EXPECT_NE(failure.status, 0);
  EXPECT_THAT(failure.output, HasSubstr("allotctl backup"));
}

}  // namespace
}  // namespace allot::test
