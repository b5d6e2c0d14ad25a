#include <absl/strings/str_replace.h>
#include <gmock/gmock.h>

#include <format>
#include <regex>

#include "tests/support/load_generator.h"

namespace allot::test {
namespace {

const std::string kPrometheusDirectory = ALLOT_DEPLOY "/prometheus/";

std::string format_address(const ApiClient& server) {
  return std::format("127.0.0.1:{}", server.port);
}

// Returns the shipped prometheus.yml with the addresses of `fleet` and 1 s intervals.
std::string make_prometheus_config(const StandaloneDeployment& fleet) {
  const std::string agents =
      format_address(fleet.agents[0]) + "', '" + format_address(fleet.agents[1]);
  return absl::StrReplaceAll(read_file(kPrometheusDirectory + "prometheus.yml"),
                             {{"15s", "1s"},
                              {"alerts.yml", kPrometheusDirectory + "alerts.yml"},
                              {"127.0.0.1:7400", format_address(fleet.coordinator)},
                              {"127.0.0.1:7401", agents}});
}

StringList read_panel_queries() {
  StringList queries;
  const Json dashboard = Json::parse(read_file(kPrometheusDirectory + "grafana.json"));
  for (const Json& panel : dashboard["panels"]) {
    for (const Json& target : panel["targets"]) {
      queries.push_back(absl::StrReplaceAll(target["expr"].get<std::string>(),
                                            {{"$budget", ".+"}, {"$__rate_interval", "1m"}}));
    }
  }
  return queries;
}

class PrometheusTest : public testing::Test {
 protected:
  // HTTP/1.0, so that no reply is chunked.
  Json call_api(const std::string& target) {
    const std::string reply =
        client_.send_raw_request("GET /api/v1/" + target + " HTTP/1.0\r\n\r\n");
    return Json::parse(reply.substr(reply.find("\r\n\r\n"))).at("data");
  }

  // Waits until `query` returns a sample that is not NaN.
  bool wait_for_sample(const std::string& query) {
    std::string target = "query?query=";
    for (const unsigned char byte : query) target += std::format("%{:02X}", byte);
    return wait_until([&] { return call_api(target)["result"].at(0)["value"][1] != "NaN"; });
  }

  Json get_rules() { return call_api("rules")["groups"].at(0)["rules"]; }

  // A rule on a series that does not exist is healthy, and never fires.
  void expect_series_exist(const std::string& query) {
    const std::regex name("allot_\\w+");
    for (std::sregex_iterator match(query.begin(), query.end(), name), end; match != end; ++match) {
      EXPECT_TRUE(wait_for_sample(match->str())) << match->str();
    }
  }

  bool wait_for_alert(const std::string& alert) {
    return wait_for_sample(std::format("ALERTS{{alertname='{}'}}", alert));
  }

  StandaloneDeployment fleet_{2};
  ApiClient client_{.port = allocate_port()};
  Process server_{{"prometheus", "--web.listen-address=" + format_address(client_),
                   "--config.file=" + fleet_.directory.write_file("prometheus.yml",
                                                                  make_prometheus_config(fleet_)),
                   "--storage.tsdb.path=" + fleet_.directory.get_path("series")},
                  fleet_.directory.get_path("prometheus.log")};
};

TEST_F(PrometheusTest, EveryPanelAndRuleQueryHasData) {
  fleet_.put_budget("api", {{"limit", 100}});
  fleet_.put_budget("daily", {{"limit", 100}, {"per", "day"}, {"per_key", true}});
  LoadGenerator load(fleet_.agents[0], "budget=api");
  ASSERT_TRUE(wait_for_sample("count(up == 1) == 3"))
      << read_file(fleet_.directory.get_path("prometheus.log"));
  ASSERT_EQ(fleet_.count_allowed_checks(2, "budget=daily&key=a"),
            2);  // Commits, for the store's latency.

  ASSERT_THAT(read_panel_queries(), testing::SizeIs(testing::Gt(0)));
  for (const std::string& query : read_panel_queries()) {
    EXPECT_TRUE(wait_for_sample(query)) << query;
    expect_series_exist(query);
  }
  for (const Json& rule : get_rules()) {
    EXPECT_EQ(rule["health"], "ok") << rule;
    expect_series_exist(rule["query"]);
  }
  EXPECT_TRUE(wait_for_sample("allot_budget_shared{budget='api'} == 1"));
  EXPECT_TRUE(wait_for_sample("allot_budget_shared{budget='daily'} == 0"));
  for (const std::string& text :
       {fleet_.coordinator.get("/metrics").body, fleet_.agents[0].get("/metrics").body}) {
    const CommandResult lint = run_command({"sh", "-c", "promtool check metrics <\"$0\"",
                                            fleet_.directory.write_file("metrics", text)});
    EXPECT_EQ(lint.status, 0) << lint.output;
  }

  load.stop();
  fleet_.agents[0].stop(SIGKILL);
  EXPECT_TRUE(wait_for_alert("AllotAgentDown"));
  EXPECT_TRUE(wait_for_sample("max_over_time(allot_lease_age_seconds[1m]) > 2"));
  fleet_.coordinator.stop();
  EXPECT_TRUE(wait_for_sample("up{job='allot-coordinator'} == 0"));
  EXPECT_TRUE(wait_for_alert("AllotCoordinatorDown"));
}

TEST(Promtool, AcceptsTheConfigAndPassesTheRuleTests) {
  for (const StringList& command :
       {StringList{"promtool", "check", "config", kPrometheusDirectory + "prometheus.yml"},
        StringList{"promtool", "test", "rules", kPrometheusDirectory + "alerts_test.yml"}}) {
    const CommandResult result = run_command(command);
    EXPECT_EQ(result.status, 0) << result.output;
  }
}

}  // namespace
}  // namespace allot::test
