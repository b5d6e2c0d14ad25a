#include <sys/resource.h>

#include <filesystem>
#include <format>
#include <future>
#include <set>

#include "tests/e2e/coordinator_fixture.h"

namespace allot::test {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr const char* kPerKeyBudgetJson =
    R"({"limit": 5, "per_key": true, "tiers": {"pro": {"limit": 50}}})";

class CoordinatorApiTest : public CoordinatorTest {
 protected:
  void SetUp() override { server_.start(); }
  ApiReply delete_resource(const std::string& path, const Headers& headers = {}) {
    return server_.send_request("DELETE", "/v1/budgets/" + path, "", headers);
  }
  ApiReply post_resource(const std::string& target, const std::string& body = "") {
    return server_.send_request("POST", "/v1/budgets/" + target, body);
  }
};

TEST_F(CoordinatorApiTest, BudgetIsCreatedReadUpdatedAndDeleted) {
  const ApiReply created = put_resource("api", R"({"limit": 120, "per": "min"})");
  EXPECT_EQ(created.status, 201);
  EXPECT_EQ(created.parse_json()["burst"], 120);
  const ApiReply unchanged = put_resource("api", get_resource("api").body);
  EXPECT_EQ(std::tuple(unchanged.status, unchanged.body, unchanged.get_header("etag")),
            std::tuple(200, created.body, created.get_header("etag")));
  EXPECT_EQ(server_.read_metric("allot_budget_limit_per_second", R"(budget="api")"), 2);
  EXPECT_EQ(delete_resource("api").status, 204);
  EXPECT_THAT(get_resource("api"), is_problem(404, "api"));
  EXPECT_THAT(delete_resource("api"), is_problem(404, "api"));
  EXPECT_THAT(server_.get("/metrics").body, Not(HasSubstr(R"("api")")));
}

TEST_F(CoordinatorApiTest, PreconditionsGuardChanges) {
  const auto put_if = [&](const char* header, const std::string& tags) {
    return put_resource("a", R"({"limit": 2})", {{header, tags}}).status;
  };
  EXPECT_EQ(put_if("If-Match", "*"), 412);
  const std::string first =
      put_resource("a", R"({"limit": 1})", {{"If-None-Match", "*"}}).get_header("etag");
  EXPECT_EQ(put_if("If-None-Match", "*"), 412);
  EXPECT_EQ(put_if("If-Match", "W/" + first), 412);
  EXPECT_EQ(put_if("If-Match", R"("x", )" + first), 200);
  EXPECT_EQ(put_if("If-Match", first), 412);
  EXPECT_EQ(put_if("If-Match", "*"), 200);
  EXPECT_THAT(delete_resource("a", {{"If-Match", first}}), is_problem(412, "If-Match"));
  EXPECT_THAT(put_resource("a", kPerKeyBudgetJson), is_problem(409, "per_key"));
  EXPECT_THAT(put_resource("a", R"({"limit": 1, "kind": "concurrency"})"), is_problem(409, "kind"));
  EXPECT_EQ(put_resource("a?force=true", kPerKeyBudgetJson).status, 200);
}

TEST_F(CoordinatorApiTest, OnlyOneConcurrentUpdateMatchesEtag) {
  const Headers match{{"If-Match", put_resource("a").get_header("etag")}};
  std::vector<std::future<int>> writers;
  for (int limit = 2; limit < 18; ++limit) {
    writers.push_back(std::async(std::launch::async, [&, limit] {
      return put_resource("a", Json{{"limit", limit}}.dump(), match).status;
    }));
  }
  std::multiset<int> statuses;
  for (auto& competitor : writers) statuses.insert(competitor.get());
  EXPECT_EQ(std::pair(statuses.count(200), statuses.count(412)), std::pair(1UL, 15UL));
}

TEST_F(CoordinatorApiTest, InvalidRequestsNameTheirCauseAndChangeNothing) {
  EXPECT_THAT(put_resource("a", R"({"limit": 1, "brust": 2})"), is_problem(400, "brust"));
  EXPECT_THAT(put_resource("a", "\xff"), is_problem(400, "JSON"));
  EXPECT_THAT(put_resource("a%20b"), is_problem(400, "name"));
  EXPECT_THAT(put_resource("a%zz"), is_problem(400, "escape"));
  EXPECT_THAT(put_resource("a?froce=true"), is_problem(400, "froce"));
  EXPECT_THAT(put_resource("a?force=maybe"), is_problem(400, "force"));
  EXPECT_THAT(put_resource("a?force=true&force=true"), is_problem(400, "repeated"));
  EXPECT_THAT(server_.get("/v2"), is_problem(404, "/v2"));
  EXPECT_EQ(server_.get("/v1/link").status, 426);
  const ApiReply posted = post_resource("a");
  EXPECT_THAT(posted, is_problem(405, "POST"));
  EXPECT_EQ(posted.get_header("allow"), "GET, HEAD, PUT, DELETE");
  EXPECT_EQ(server_.get("/v1/budgets").parse_json(),
            Json::parse(R"({"budgets": [], "next": null})"));
}

TEST_F(CoordinatorApiTest, OverridesAcceptBinaryKeysAndSurviveBudgetUpdate) {
  put_resource("shared");
  EXPECT_THAT(put_resource("shared/overrides/k"), is_problem(400, "per_key"));
  EXPECT_THAT(put_resource("none/overrides/k"), is_problem(404, "none"));
  put_resource("a", kPerKeyBudgetJson);
  EXPECT_THAT(put_resource("a/overrides/" + std::string(513, 'k')), is_problem(400, "key"));
  EXPECT_THAT(put_resource("a/overrides/k", R"({"limit": 1, "per": "month"})"),
              is_problem(400, "per"));
  const std::string path = "a/overrides/%FF%2F+";
  EXPECT_EQ(put_resource(path).status, 201);
  EXPECT_EQ(
      put_resource(path, R"({"limit": 7})", {{"If-Match", get_resource(path).get_header("etag")}})
          .status,
      200);
  put_resource("a", R"({"limit": 6, "per_key": true})");
  EXPECT_EQ(get_resource("a/overrides").parse_json()["overrides"],
            Json::parse(R"([{"key": "\ufffd/+", "key_escaped": "%FF/+", "limit": 7}])"));
  EXPECT_EQ(get_resource("a/usage?key=%ff/%2B").parse_json()["limit"], 7);
  EXPECT_EQ(delete_resource(path).status, 204);
  EXPECT_THAT(get_resource(path), is_problem(404, "override"));
}

TEST_F(CoordinatorApiTest, UsageAndResetValidateKey) {
  put_resource("a", kPerKeyBudgetJson);
  put_resource("shared");
  EXPECT_EQ(get_resource("a/usage?key=k").parse_json()["remaining"], 5);
  EXPECT_EQ(get_resource("a/usage?key=k&tier=pro").parse_json()["remaining"], 50);
  EXPECT_EQ(get_resource("a/usage?key=k&tier=").parse_json()["remaining"], 5);
  EXPECT_EQ(get_resource("a/usage").parse_json()["keys"], Json::array());
  EXPECT_EQ(get_resource("shared/usage").parse_json()["full_in_ms"], 0);
  EXPECT_THAT(get_resource("a/usage?key=k&tier=gold"), is_problem(400, "gold"));
  EXPECT_THAT(post_resource("a/reset"), is_problem(400, "all=true"));
  EXPECT_THAT(post_resource("a/reset?key="), is_problem(400, "key"));
  EXPECT_THAT(post_resource("a/reset?key=k&all=true"), is_problem(400, "not both"));
  EXPECT_THAT(post_resource("shared/reset?key=k"), is_problem(400, "one bucket"));
  EXPECT_THAT(post_resource("shared/reset", R"({"key": "k"})"), is_problem(400, "no body"));
  for (const char* target : {"a/reset?key=k", "a/reset?all=true", "shared/reset"}) {
    EXPECT_EQ(post_resource(target).status, 204) << target;
  }
}

TEST_F(CoordinatorApiTest, AcknowledgedChangesSurviveStopAndCrash) {
  put_resource("a", kPerKeyBudgetJson);
  for (const int signal : {SIGKILL, SIGTERM}) {
    const std::string limit = Json{{"limit", signal}}.dump();
    const std::string etag = put_resource("b", limit).get_header("etag");
    put_resource("a/overrides/k", limit);
    EXPECT_EQ(server_.stop(signal), signal == SIGTERM ? 0 : -SIGKILL);
    server_.start();
    EXPECT_EQ(get_resource("b").get_header("etag"), etag);
    EXPECT_EQ(get_resource("a/overrides/k").parse_json()["limit"], signal);
  }
}

TEST_F(CoordinatorApiTest, FullDiskRejectsChangesUntilSpaceIsFreed) {
  put_resource("a");
  rlimit original_limit{};
  getrlimit(RLIMIT_FSIZE, &original_limit);
  const rlimit full{.rlim_cur = 4000, .rlim_max = original_limit.rlim_max};
  ASSERT_EQ(prlimit(server_.get_process().get_pid(), RLIMIT_FSIZE, &full, nullptr), 0);
  EXPECT_THAT(put_resource("a", R"({"limit": 2})"), is_problem(503, "disk"));
  EXPECT_EQ(get_resource("a").parse_json()["limit"], 1);
  EXPECT_EQ(server_.read_metric("allot_store_failing"), 1);
  ASSERT_EQ(prlimit(server_.get_process().get_pid(), RLIMIT_FSIZE, &original_limit, nullptr), 0);
  EXPECT_TRUE(server_.wait_for_log("the store works again"));
  EXPECT_EQ(put_resource("b").status, 201);
  server_.stop(SIGKILL);
  server_.start();
  EXPECT_EQ(get_resource("a").parse_json()["limit"], 1);
}

TEST_F(CoordinatorApiTest, LockedOrCorruptStoreFailsStartup) {
  put_resource("a");
  Server competitor("allot-coordinator", server_.flags);
  EXPECT_THAT([&] { competitor.start(); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("locked")));
  server_.stop();
  std::filesystem::resize_file(directory_.get_path("data/allot.db"), 0);
  expect_startup_failure("corrupt");
}

TEST_F(CoordinatorTest, BudgetsFileCreatesOnlyMissingBudgets) {
  add_flags({"--budgets", directory_.write_file("b.yaml", "budgets:\n  a: {limit: 5}\n")});
  server_.start();
  EXPECT_EQ(put_resource("a").status, 200);
  server_.stop();
  directory_.write_file("b.yaml", "budgets:\n  a: {limit: 5}\n  b: {limit: 6}\n  c: {limit: x}\n");
  expect_startup_failure("b.yaml:4: budgets.c.limit");
  directory_.write_file("b.yaml", "budgets:\n  a: {limit: 5}\n  c: {limit: 7}\n");
  server_.start();
  EXPECT_EQ(get_resource("a").parse_json()["limit"], 1);
  EXPECT_EQ(get_resource("b").status, 404);
  EXPECT_EQ(get_resource("c").parse_json()["limit"], 7);
  EXPECT_THAT(server_.read_log(), HasSubstr("budget a differs"));
  EXPECT_THAT(server_.read_log(), Not(HasSubstr("did not stop cleanly")));
}

TEST_F(CoordinatorTest, ListsArePaged) {
  Json file{{"budgets", {{"a", Json::parse(kPerKeyBudgetJson)}}}};
  for (int i = 1000; i < 2500; ++i) {
    file["budgets"][std::format("b{}", i)] = {{"limit", 1}};
    file["budgets"]["a"]["overrides"][std::format("k{}%", i)] = {{"limit", 1}};
  }
  add_flags({"--budgets", directory_.write_file("b.json", file.dump())});
  server_.start();
  EXPECT_EQ(server_.get("/v1/budgets").parse_json()["next"], "b1998");
  EXPECT_EQ(server_.get("/v1/budgets?after=b1998").parse_json()["budgets"].size(), 501);
  EXPECT_EQ(get_resource("a/overrides").parse_json()["next"], "k1999%25");
  const Json last_page = get_resource("a/overrides?after=k1999%2525").parse_json();
  EXPECT_EQ(last_page["overrides"].size(), 500);
  EXPECT_EQ(last_page["next"], nullptr);
}

}  // namespace
}  // namespace allot::test
