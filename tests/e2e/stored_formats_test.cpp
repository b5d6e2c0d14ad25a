#include <absl/strings/escaping.h>
#include <absl/strings/str_split.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <format>
#include <set>

#include "tests/support/etcd_cluster.h"
#include "tests/support/standalone_deployment.h"

// Opens copies of what release 0.2.0 stored. tests/fixtures/0.2.0/generate.sh has the requests that
// the expected values follow from.
namespace allot::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

std::string get_fixture_path(const std::string& name) { return ALLOT_FIXTURES "/0.2.0/" + name; }

// Later releases may add fields to a reply, so objects match if `actual` has those of `expected`.
bool contains_fields(const Json& actual, const Json& expected) {
  if (!expected.is_object()) return actual == expected;
  return std::ranges::all_of(expected.items(), [&](const auto& field) {
    return actual.contains(field.key()) && contains_fields(actual[field.key()], field.value());
  });
}

void expect_fields(const ApiReply& reply, const Json& expected) {
  EXPECT_PRED2(contains_fields, reply.parse_json(), expected);
}

StringList list_field(const Json& items, const std::string& field) {
  StringList values;
  for (const Json& item : items) values.push_back(item.at(field));
  return values;
}

void expect_budgets(const Server& coordinator) {
  Json budgets = Json::parse(read_file(get_fixture_path("budgets.json"))).at("budgets");
  budgets["raised"]["burst"] = 100;
  budgets["plans"].erase("overrides");
  for (const auto& [name, budget] : budgets.items())
    expect_fields(coordinator.get("/v1/budgets/" + name), budget);
  EXPECT_EQ(coordinator.get("/v1/budgets").parse_json().at("budgets").size(), budgets.size());
}

void expect_overrides(const Server& coordinator) {
  const std::string path = "/v1/budgets/plans/overrides";
  expect_fields(coordinator.get(path + "/acme"), {{"limit", 50}, {"burst", 500}});
  expect_fields(coordinator.get(path + "/root"), {{"unlimited", true}});
  expect_fields(coordinator.get(path + "/zo%C3%AB%20%2F%207"), {{"limit", 7}, {"per", "300d"}});
  expect_fields(coordinator.get(path + "/%FF%00"), {{"limit", 11}});
  EXPECT_EQ(coordinator.get(path).parse_json().at("overrides").size(), 4);
}

void expect_usage(const Server& coordinator) {
  const std::vector<std::pair<std::string, Json>> expected_usages{
      {"credits/usage", {{"used", 250}, {"remaining", 750}}},
      {"raised/usage", {{"used", 8}, {"remaining", 92}}},
      {"plans/usage?key=alice", {{"used", 30}, {"remaining", 70}}},
      {"plans/usage?key=bob", {{"used", 120}, {"remaining", 180}, {"tier", "pro"}}},
      {"plans/usage?key=acme", {{"used", 400}, {"remaining", 100}, {"overridden", true}}},
      {"plans/usage?key=%FF%00", {{"used", 4}, {"remaining", 7}}},
      {"plans/usage?key=debtor", {{"used", 160}, {"remaining", 0}}},
      {"plans/usage?key=reset", {{"used", 0}, {"remaining", 100}}},
      {"monthly/usage?key=alice", {{"used", 600}, {"remaining", 400}}},
      {"monthly/usage?key=debtor", {{"used", 1500}, {"remaining", 0}}},
      {"window/usage?key=alice", {{"used", 70}, {"remaining", 430}}},
      {"log/usage?key=alice", {{"used", 5}, {"remaining", 15}}},
      {"jobs/usage", {{"remaining", 3}}}};
  for (const auto& [path, expected] : expected_usages) {
    SCOPED_TRACE(path);
    expect_fields(coordinator.get("/v1/budgets/" + path), expected);
  }
}

// /readyz does not wait for a cluster's shards to be claimed.
void wait_until_serving(const Server& coordinator) {
  ASSERT_TRUE(wait_until([&] {
    const ApiReply reply = coordinator.get("/v1/budgets/plans/usage");
    return reply.status == 200 && !reply.parse_json().value("partial", false) &&
           coordinator.read_metric("allot_serving") == 1;
  }));
}

StringList list_lost_agents(const Server& coordinator) {
  return list_field(coordinator.get("/v1/agents").parse_json().at("lost"), "name");
}

// Also shows that the store takes writes, and opens again after them.
void expect_stored_state(Server& coordinator) {
  expect_budgets(coordinator);
  expect_overrides(coordinator);
  expect_usage(coordinator);
  {
    AgentServer agent(coordinator.get_url(), {});
    agent.start();
    EXPECT_EQ(agent.check_with_retry("budget=plans&key=alice&cost=71").status, 429);
    EXPECT_EQ(agent.check_with_retry("budget=plans&key=carol&cost=15").status, 200);
    EXPECT_EQ(agent.stop(), 0);
  }
  ASSERT_EQ(coordinator.stop(), 0);
  wait_until_serving(coordinator.start());
  expect_budgets(coordinator);
  expect_overrides(coordinator);
  expect_usage(coordinator);
  expect_fields(coordinator.get("/v1/budgets/plans/usage?key=carol"), {{"used", 15}});
}

// Each key gets its original mod_revision, as from an etcd snapshot, because the names of the keys
// in levels/ hold revisions. A leased key gets a lease with its original id and TTL.
void load_etcd_dump(const EtcdCluster& etcd, const std::string& name) {
  const auto make_put = [](const Json& row) -> Json {
    return {{"request_put",
             {{"key", absl::Base64Escape(row.at("key").get<std::string>())},
              {"value", row.at("value")},
              {"lease", row.at("lease")}}}};
  };
  std::map<int, Json> puts_by_revision;
  std::map<int, std::string> leases_by_revision;
  const StringList lines =
      absl::StrSplit(read_file(get_fixture_path(name)), '\n', absl::SkipEmpty());
  for (const std::string& line : lines) {
    const Json row = Json::parse(line);
    puts_by_revision[row.at("revision")].push_back(make_put(row));
    if (row.at("lease") != "0") leases_by_revision[row.at("revision")] = row.at("lease");
  }
  ASSERT_THAT(puts_by_revision, testing::Not(IsEmpty()));
  const Json padding = make_put({{"key", "/padding"}, {"value", ""}, {"lease", "0"}});
  std::set<std::string> granted_leases;
  // An empty etcd is at revision 1.
  for (int revision = 2; revision <= puts_by_revision.rbegin()->first; ++revision) {
    const auto lease = leases_by_revision.find(revision);
    if (lease != leases_by_revision.end() && granted_leases.insert(lease->second).second)
      etcd.call_gateway(0, "lease/grant", Json{{"ID", lease->second}, {"TTL", 3}}.dump());
    const auto puts = puts_by_revision.find(revision);
    const Json changes = puts == puts_by_revision.end() ? Json::array({padding}) : puts->second;
    const Json reply =
        Json::parse(etcd.call_gateway(0, "kv/txn", Json{{"success", changes}}.dump()));
    ASSERT_EQ(reply.at("header").at("revision"), std::to_string(revision));
  }
}

class Release020Test : public testing::Test {
 protected:
  std::string copy_fixture(const std::string& name) const {
    std::filesystem::copy(get_fixture_path(name), directory_.get_path(name));
    return directory_.get_path(name);
  }

  TempDir directory_;
};

TEST_F(Release020Test, SqliteStoreOpensAfterACleanStop) {
  Server coordinator("allot-coordinator", {"--data", copy_fixture("sqlite-clean")});
  wait_until_serving(coordinator.start());
  EXPECT_THAT(list_lost_agents(coordinator), UnorderedElementsAre("connected", "killed"));
  expect_stored_state(coordinator);
}

TEST_F(Release020Test, SqliteStoreOpensAfterACrash) {
  ASSERT_GT(std::filesystem::file_size(get_fixture_path("sqlite-crash/allot.db-wal")), 0);
  Server coordinator("allot-coordinator", {"--data", copy_fixture("sqlite-crash")});
  wait_until_serving(coordinator.start());
  EXPECT_THAT(list_lost_agents(coordinator), UnorderedElementsAre("connected", "killed"));
  expect_stored_state(coordinator);
}

TEST_F(Release020Test, BackupRestoresToSqlite) {
  const StringList store_flags{"--data", directory_.get_path("store")};
  Server coordinator("allot-coordinator", store_flags);
  coordinator.flags.append_range(StringList{"--restore", copy_fixture("allot.backup")});
  wait_until_serving(coordinator.start());
  coordinator.flags = store_flags;
  expect_stored_state(coordinator);
}

TEST_F(Release020Test, BackupRestoresToEtcd) {
  const EtcdCluster etcd;
  const StringList store_flags{"--etcd", etcd.get_urls()};
  Server coordinator("allot-coordinator", store_flags);
  coordinator.flags.append_range(StringList{"--restore", copy_fixture("allot.backup")});
  wait_until_serving(coordinator.start());
  coordinator.flags = store_flags;
  expect_stored_state(coordinator);
}

TEST_F(Release020Test, EtcdStoreOpensAfterACleanStop) {
  const EtcdCluster etcd;
  ASSERT_NO_FATAL_FAILURE(load_etcd_dump(etcd, "etcd-clean.jsonl"));
  Server coordinator("allot-coordinator", {"--etcd", etcd.get_urls()});
  wait_until_serving(coordinator.start());
  EXPECT_THAT(list_lost_agents(coordinator), UnorderedElementsAre("connected", "killed"));
  expect_stored_state(coordinator);
}

TEST_F(Release020Test, EtcdStoreOpensBeforeCrashedSessionExpires) {
  const EtcdCluster etcd;
  ASSERT_NO_FATAL_FAILURE(load_etcd_dump(etcd, "etcd-crash.jsonl"));
  Server coordinator("allot-coordinator", {"--etcd", etcd.get_urls()});
  wait_until_serving(coordinator.start());
  EXPECT_THAT(list_lost_agents(coordinator), UnorderedElementsAre("connected", "killed"));
  expect_stored_state(coordinator);
}

TEST_F(Release020Test, AgentDataServesChecksWithoutACoordinator) {
  AgentServer agent(std::format("http://127.0.0.1:{}", allocate_port()),
                    {"--data", copy_fixture("agent-data")});
  agent.start();
  const std::vector<std::pair<std::string, Json>> expected_replies{
      {"plans&key=alice", {{"limit", 100}, {"degraded", true}}},
      {"plans&key=bob&tier=pro", {{"limit", 200}}},
      {"plans&key=bob&tier=internal", {{"allowed", true}}},
      {"plans&key=acme", {{"limit", 50}}},
      {"plans&key=root", {{"allowed", true}}},
      {"plans&key=%FF%00", {{"limit", 11}}},
      {"monthly&key=alice", {{"limit", 1000}, {"reason", "outage"}}},
      {"window&key=alice", {{"limit", 500}}},
      {"log&key=alice", {{"limit", 20}, {"reason", "outage"}}},
      {"jobs", {{"limit", 5}, {"reason", "outage"}}},
      {"edge&key=alice", {{"allowed", true}}},
      {"server", {{"allowed", true}, {"remaining", 2}}}};
  for (const auto& [query, expected] : expected_replies) {
    SCOPED_TRACE(query);
    expect_fields(agent.check("budget=" + query), expected);
  }
  EXPECT_EQ(agent.check("budget=deleted").status, 404);
}

// The agent's data is from the fleet that wrote this store.
TEST_F(Release020Test, AgentWithCachedDataReconnects) {
  Server coordinator("allot-coordinator", {"--data", copy_fixture("sqlite-clean")});
  wait_until_serving(coordinator.start());
  AgentServer agent(coordinator.get_url(), {"--data", copy_fixture("agent-data"), "--name", "new"});
  agent.start();
  ASSERT_TRUE(agent.wait_for_metric("allot_coordinator_up", 1));
  expect_fields(agent.check_with_retry("budget=monthly&key=alice&cost=400"),
                {{"allowed", true}, {"remaining", 0}});
  EXPECT_THAT(list_field(coordinator.get("/v1/agents").parse_json().at("agents"), "name"),
              ElementsAre("new"));
}

}  // namespace
}  // namespace allot::test
