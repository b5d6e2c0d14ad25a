#include <gmock/gmock.h>

#include <format>

#include "tests/support/certificate.h"
#include "tests/support/load_generator.h"
#include "tests/support/tcp_proxy.h"

// Agents and a standalone coordinator, without faults.
namespace allot::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

const Json kTenTokensNoRefill{{"limit", 0}, {"burst", 10}};

Json make_weekly_budget(int limit, Json budget = Json::object()) {
  budget.update({{"limit", limit}, {"per", "7d"}});
  return budget;
}

std::string encode_check_request(const std::string& query) {
  return HttpRequest{.target = "/v1/check?" + query}.to_bytes();
}

void expect_problem(const ApiReply& reply, int status, const std::string& expected_text) {
  EXPECT_EQ(reply.status, status) << reply.body;
  EXPECT_EQ(reply.get_header("content-type"), "application/problem+json");
  EXPECT_THAT(reply.parse_json().value("detail", ""), HasSubstr(expected_text));
}

TEST(AgentTest, ThreeAgentsShareOneBudgetAndExportMetrics) {
  StandaloneDeployment fleet(3);
  fleet.put_budget("b", kTenTokensNoRefill);
  EXPECT_EQ(fleet.count_allowed_checks(30, "budget=b"), 10);
  const auto sum_metric = [&](const std::string& name, const std::string& label) {
    double sum = 0;
    for (const AgentServer& agent : fleet.agents) sum += agent.read_metric(name, label);
    return sum;
  };
  EXPECT_EQ(sum_metric("allot_decisions_total", R"(result="allowed")"), 10);
  EXPECT_EQ(sum_metric("allot_denials_total", R"(reason="exhausted")"), 20);
  EXPECT_EQ(sum_metric("allot_tokens_spent_total", R"(budget="b")"), 10);

  const AgentServer& agent = fleet.agents[0];
  ASSERT_EQ(fleet.coordinator.send_request("DELETE", "/v1/budgets/b").status, 204);
  EXPECT_TRUE(wait_until([&] { return agent.check("budget=b").status == 404; }));
  EXPECT_THAT(agent.get("/metrics").body, Not(HasSubstr(R"(budget="b")")));
}

TEST(AgentTest, SingleAgentDecidesHotBucketLocally) {
  StandaloneDeployment fleet(1);
  fleet.put_budget("b", {{"limit", 200}, {"burst", 400}});
  const AgentServer& agent = fleet.agents[0];
  LoadGenerator load(agent, "budget=b");
  ASSERT_TRUE(load.wait_for_responses(2000));
  EXPECT_LT(agent.read_metric("allot_decisions_waited_total"), load.response_count / 2);
  EXPECT_THAT(agent.read_log(), Not(HasSubstr("bad frame")));
}

TEST(AgentTest, InvalidAndHeadRequestsSpendNothing) {
  StandaloneDeployment fleet(1);
  fleet.put_budget("b", make_weekly_budget(1, {{"per_key", true}}));
  const AgentServer& agent = fleet.agents[0];
  expect_problem(agent.check("budget=b"), 400, "key");
  expect_problem(agent.check("budget=b&key=k&tier=gold"), 400, "tier");
  expect_problem(agent.check("budget=b&key=k&cost=0"), 400, "cost");
  expect_problem(agent.check("budget=no%FFpe"), 404, "pe");
  expect_problem(agent.get("/v1/budgets"), 404, "/v1/check");
  EXPECT_EQ(agent.send_request("PUT", "/v1/check?budget=b&key=k").get_header("allow"),
            "GET, HEAD, POST");
  EXPECT_EQ(agent.get("/v1/charge?budget=b&key=k").get_header("allow"), "POST");
  EXPECT_EQ(agent.connect().send_request({"HEAD", "/v1/check?budget=b&key=k"}).status, 200);
  EXPECT_EQ(fleet.count_allowed_checks(2, "budget=b&key=k"), 1);
}

TEST(AgentTest, ThreadsAllowExactlyTheBurst) {
  StandaloneDeployment fleet(2, {"--threads", "3"});
  fleet.put_budget("b", {{"limit", 0}, {"burst", 2000}, {"on_outage", "deny"}});
  std::deque<LoadGenerator> loads;
  for (int n = 0; n < 8; ++n) loads.emplace_back(fleet.agents[n % 2], "budget=b");
  int allowed = 0;
  for (LoadGenerator& load : loads)
    ASSERT_TRUE(wait_until([&] { return load.response_count >= 400; }));
  for (LoadGenerator& load : loads) {
    load.stop();
    allowed += load.allowed_count;
    EXPECT_EQ(load.unexpected_status_count + load.dropped_count, 0);
  }
  EXPECT_TRUE(
      wait_until([&] { return (allowed += fleet.count_allowed_checks(20, "budget=b")) >= 2000; }));
  EXPECT_EQ(allowed, 2000);
}

TEST(AgentTest, PipelinedRepliesStayOrderedOnUnixSocket) {
  StandaloneDeployment fleet(0);
  const std::string path = fleet.directory.get_path("agent.sock");
  fleet.add_agent({"--listen", "unix:" + path, "--threads", "2"});
  fleet.put_budget("quiet", make_weekly_budget(1, {{"per_key", true}}));
  fleet.put_budget("local", make_weekly_budget(1000, {{"enforcement", "local"}}));
  std::string requests;
  for (int n = 0; n < 400; ++n) {
    requests += encode_check_request(std::format("budget=quiet&key={}", n / 2)) +
                encode_check_request("budget=local");
  }
  RawClient client({.path = path});
  client.send_bytes(requests);
  client.shutdown_write();
  for (int n = 0; n < 400; ++n) {
    const Json pending = Json::parse(client.read_response().body);
    ASSERT_EQ(pending["limit"], 1) << n;
    ASSERT_EQ(pending["allowed"], n % 2 == 0) << n << pending;
    ASSERT_EQ(Json::parse(client.read_response().body)["limit"], 1000) << n;
  }
  EXPECT_EQ(client.read_to_end(), "");
}

TEST(AgentTest, GateChargesOnceForAnyMethodAndPath) {
  StandaloneDeployment fleet(2, {"--trusted-hops", "1"});
  fleet.put_budget("ip", {{"limit", 4}, {"per", "1h"}, {"per_key", true}});
  std::vector<int> statuses;
  HttpResponse last;
  for (const auto& [method, tail] : {std::pair{"GET", "?cost=0&key=z"},
                                     {"HEAD", "/100%?q[]=1|2"},
                                     {"PROPFIND", "/../x"},
                                     {"ODD", "/\xff"},
                                     {"POST", ""}}) {
    const std::string chain = std::format("198.51.100.{}, 192.0.2.1, 10.0.0.1", statuses.size());
    last = fleet.agents[statuses.size() % 2].connect().send_request(
        {method, std::format("/v1/gate/ip{}", tail), "cost=0", {"X-Forwarded-For: " + chain}});
    statuses.push_back(last.status);
  }
  EXPECT_THAT(statuses, ElementsAre(200, 200, 200, 200, 429));
  EXPECT_EQ(last.body, "");
  EXPECT_EQ(last.get_header("ratelimit-policy"), R"("ip";q=4;w=3600)");
  EXPECT_EQ(last.get_header("ratelimit"), R"("ip";r=0;t=)" + last.get_header("retry-after"));

  const AgentServer& agent = fleet.agents[0];
  EXPECT_EQ(agent.check("budget=ip&key=192.0.2.1").status, 429);
  fleet.put_budget("jobs", {{"kind", "concurrency"}, {"limit", 1}});
  expect_problem(agent.get("/v1/gate/ip,jobs"), 400, "jobs");
  expect_problem(agent.get("/v1/gate/ip,nope"), 404, "nope");
}

TEST(AgentTest, GateResolvesKeyOfNewBudget) {
  StandaloneDeployment fleet(0);
  const TcpProxy slow_link(fleet.coordinator.port);
  RawClient client = fleet.add_agent({}, slow_link.get_url()).connect();
  for (int n = 0; n < 20; ++n) {
    const std::string name = std::format("b{}", n);
    fleet.put_budget(name,
                     make_weekly_budget(1, {{"per_key", true}, {"key_from", "header:X-User"}}));
    ASSERT_EQ(client.send_request({"GET", "/v1/gate/" + name, "", {"X-User: alice"}}).status, 200);
    ASSERT_EQ(client.get("/v1/check?key=alice&budget=" + name).status, 429);
  }
}

TEST(AgentTest, GateCheckLeaksNoPermitAfterKindChange) {
  StandaloneDeployment fleet(0);
  TcpProxy slow_link(fleet.coordinator.port);
  const AgentServer& agent = fleet.add_agent({}, slow_link.get_url());
  fleet.put_budget("b", {{"limit", 100}, {"enforcement", "exact"}});
  ASSERT_TRUE(wait_until([&] { return agent.get("/v1/gate/b").status == 200; }));

  // The blocked link makes the gate accept the check under the old kind, even on a slow machine.
  const double decision_count = agent.read_metric("allot_decisions_total");
  slow_link.block_traffic();
  fleet.put_budget("b?force=true", {{"limit", 1}, {"kind", "concurrency"}});
  RawClient client = agent.connect();
  client.send_bytes(HttpRequest{.target = "/v1/gate/b"}.to_bytes());
  // Not asserted: a forwarding pass that began before the block may still deliver the update.
  std::ignore = wait_until([&] {
    return agent.read_metric("allot_parked_checks") == 1 ||
           agent.read_metric("allot_decisions_total") > decision_count;
  });
  slow_link.unblock_traffic();
  EXPECT_NE(client.read_response().status, 404);
  EXPECT_TRUE(wait_until([&] { return agent.check("budget=b").parse_json().contains("ticket"); }));
}

TEST(AgentTest, TicketSettlesOnceAndOnlyAtIssuingAgent) {
  StandaloneDeployment fleet(2);
  fleet.put_budget("tpm", make_weekly_budget(100));
  fleet.put_budget("rpm", make_weekly_budget(1));
  const AgentServer& agent = fleet.agents[0];
  const Json items{{{"budget", "tpm"}, {"cost", 60}}, {{"budget", "rpm"}}};
  const Json ticket =
      agent.post("/v1/check", {{"checks", items}, {"reserve", true}}).parse_json()["ticket"];
  const Json settlement{{"ticket", ticket}, {"costs", {{"tpm", 10}}}};
  expect_problem(fleet.agents[1].post("/v1/settle", settlement), 404, "ticket");
  expect_problem(agent.post("/v1/settle", {{"ticket", ticket}, {"cost", 1}}), 400, "costs");
  const Json charge{{"budget", "tpm"}, {"cost", 7}, {"id", "x"}};
  for (int n = 0; n < 2; ++n) {
    EXPECT_EQ(agent.post("/v1/settle", settlement).status, 200);
    EXPECT_EQ(agent.post("/v1/charge", charge).status, 200);
  }
  const auto is_allowed = [&](int cost) {
    return fleet.agents[1].check(std::format("budget=tpm&peek=true&cost={}", cost)).status == 200;
  };
  EXPECT_TRUE(wait_until([&] { return is_allowed(83) && !is_allowed(84); }));
  EXPECT_EQ(fleet.count_allowed_checks(2, "budget=rpm"), 0);
}

TEST(AgentTest, DisconnectedWaiterSpendsNothingAndDoesNotBlockOthers) {
  StandaloneDeployment fleet(1);
  fleet.put_budget("b", {{"limit", 3}, {"per", "1m"}, {"burst", 1}});
  const AgentServer& agent = fleet.agents[0];
  ASSERT_EQ(fleet.count_allowed_checks(1, "budget=b"), 1);
  std::array clients{agent.connect(), agent.connect()};
  double pending = 0;
  for (RawClient& client : clients) {
    client.send_bytes(encode_check_request("budget=b&wait_ms=60000"));
    ASSERT_TRUE(agent.wait_for_metric("allot_parked_checks", ++pending));
  }
  clients[0].shutdown_write();
  EXPECT_EQ(clients[0].read_response().status, 408);
  fleet.put_budget("b", {{"limit", 10}, {"burst", 1}});
  EXPECT_EQ(clients[1].read_response().status, 200);
  EXPECT_EQ(agent.read_metric("allot_tokens_spent_total"), 2);
}

TEST(AgentTest, CrossSiteRequestIsRejectedWithoutClientAuth) {
  StandaloneDeployment fleet(1);
  fleet.put_budget("b", make_weekly_budget(100));
  const AgentServer& default_agent = fleet.agents[0];
  const AgentServer& unauthenticated_agent = fleet.add_agent({"--no-client-auth"});
  const AgentServer& token_agent =
      fleet.add_agent({"--client-token-file", fleet.directory.write_file("clients", "secret")});
  const std::string body = R"({"budget": "b", "cost": 1})";
  for (Headers browser_headers :
       {Headers{{"Origin", "https://example.com"}}, Headers{{"Origin", "null"}},
        Headers{{"Sec-Fetch-Site", "cross-site"}}}) {
    browser_headers.emplace("Allot-Token", "secret");
    for (const char* path : {"/v1/check", "/v1/settle", "/v1/charge"}) {
      expect_problem(default_agent.send_request("POST", path, body, browser_headers), 403,
                     "web page");
    }
    expect_problem(default_agent.send_request("GET", "/v1/gate/b", "", browser_headers), 403,
                   "X-Forwarded-For");
    EXPECT_EQ(unauthenticated_agent.send_request("POST", "/v1/check", body, browser_headers).status,
              200);
    EXPECT_EQ(token_agent.send_request("POST", "/v1/check", body, browser_headers).status, 200);
    expect_problem(unauthenticated_agent.send_request("GET", "/v1/gate/b", "", browser_headers),
                   403, "X-Forwarded-For");
    EXPECT_EQ(token_agent.send_request("GET", "/v1/gate/b", "", browser_headers).status, 200);
    browser_headers.emplace("X-Forwarded-For", "192.0.2.1");
    EXPECT_EQ(unauthenticated_agent.send_request("GET", "/v1/gate/b", "", browser_headers).status,
              200);
  }
  EXPECT_EQ(
      default_agent.send_request("POST", "/v1/check", body, {{"Origin", "http://localhost:3000"}})
          .status,
      200);
}

TEST(AgentTest, ClientTokensProtectEndpointsAndReload) {
  StandaloneDeployment fleet(0);
  const ApiClient scraper{.port = allocate_port()};
  const std::string file = fleet.directory.write_file("clients", "old-0123456789abcdef\r\n");
  AgentServer& agent = fleet.add_agent(
      {"--client-token-file", file, "--metrics-listen", std::format("127.0.0.1:{}", scraper.port)});
  fleet.put_budget("b", make_weekly_budget(100));
  const auto get_gate_status = [&](const Headers& headers) {
    return agent.send_request("GET", "/v1/gate/b", "", headers).status;
  };
  EXPECT_EQ(get_gate_status({}), 401);
  EXPECT_EQ(agent.get("/metrics").status, 401);
  EXPECT_EQ(get_gate_status({{"Authorization", "Bearer old-0123456789abcdef"}}), 200);
  EXPECT_EQ(
      get_gate_status({{"Authorization", "Bearer user"}, {"Allot-Token", "old-0123456789abcdef"}}),
      200);
  EXPECT_EQ(scraper.read_metric("allot_tokens_spent_total"), 2);
  EXPECT_EQ(scraper.get("/v1/gate/b").status, 404);

  fleet.directory.write_file("clients", "");
  agent.get_process().send_signal(SIGHUP);
  ASSERT_TRUE(agent.wait_for_log("keeping the old client tokens"));
  EXPECT_EQ(get_gate_status({{"Allot-Token", "old-0123456789abcdef"}}), 200);
  fleet.directory.write_file("clients", "new-0123456789abcdef");
  agent.get_process().send_signal(SIGHUP);
  EXPECT_TRUE(wait_until(
      [&] { return get_gate_status({{"Allot-Token", "old-0123456789abcdef"}}) == 401; }));
  EXPECT_EQ(get_gate_status({{"Allot-Token", "new-0123456789abcdef"}}), 200);
  EXPECT_THAT(agent.read_log(), Not(HasSubstr("0123456789abcdef")));
}

TEST(AgentTest, LinkVerifiesHostNameAndReloadsCredentials) {
  TempDir directory;
  const Certificate valid = make_certificate(directory, "right", "IP:127.0.0.1");
  const Certificate other = make_certificate(directory, "other", "IP:127.0.0.1");
  Server coordinator(
      "allot-coordinator",
      {"--data", directory.get_path("store"), "--tls-cert", valid.cert_file, "--tls-key",
       valid.key_file, "--agent-token-file", directory.write_file("agents", "right-0123456789ab")});
  coordinator.ca_file = valid.cert_file;
  coordinator.start();

  AgentServer misnamed(
      std::format("https://localhost:{}", coordinator.port),
      {"--ca-file", valid.cert_file, "--token-file", directory.get_path("agents")});
  EXPECT_TRUE(misnamed.start("/healthz").wait_for_log("hostname mismatch"));

  AgentServer agent(coordinator.get_url(), {"--ca-file", other.cert_file, "--token-file",
                                            directory.write_file("token", "wrong-0123456789ab")});
  EXPECT_TRUE(agent.start("/healthz").wait_for_log("certificate"));
  directory.write_file("other.crt", read_file(valid.cert_file));
  agent.get_process().send_signal(SIGHUP);
  EXPECT_TRUE(agent.wait_for_log("HTTP 401"));
  directory.write_file("token", "right-0123456789ab");
  agent.get_process().send_signal(SIGHUP);
  EXPECT_TRUE(wait_until([&] { return agent.get("/readyz").status == 200; }));

  expect_problem(misnamed.check("budget=b"), 503, "coordinator");
  const std::string log = misnamed.read_log();
  EXPECT_EQ(log.find("hostname mismatch"), log.rfind("hostname mismatch")) << "logged only once";
}

TEST(AgentTest, StartupFailureNamesItsCause) {
  TempDir directory;
  const std::string duplicate_file =
      directory.write_file("twice.yaml", "budgets:\n  a: {limit: 1}\n  a: {limit: 2}\n");
  directory.write_file("catalog", "allot-agent-data 1\nfleet 3\n");
  const std::vector<std::pair<StringList, std::string>> cases{
      {{"--listen", std::format("0.0.0.0:{}", allocate_port())}, "--no-client-auth"},
      {{"--client-token-file", duplicate_file, "--no-client-auth"}, "not both"},
      {{"--budgets", duplicate_file}, "--expected-agents"},
      {{"--expected-agents", "3"}, "--budgets"},
      {{"--budgets", duplicate_file, "--expected-agents", "3"}, "twice.yaml:3"},
      {{"--data", directory.get_path()}, "corrupt"},
      {{"--data", duplicate_file}, "twice.yaml"},
      {{"--token-file", directory.get_path("absent")}, "absent"},
      {{"--ca-file", duplicate_file}, "https"},
      {{"--threads", "0"}, "--threads"}};
  const std::string unused_address = std::format("http://127.0.0.1:{}", allocate_port());
  for (auto [command, expected_error] : cases) {
    command.insert(command.begin(),
                   {get_program_path("allot-agent"), "--coordinator", unused_address, "--listen",
                    "unix:" + directory.get_path("sock")});
    const CommandResult result = run_command(command);
    EXPECT_EQ(result.status, 1) << expected_error;
    EXPECT_THAT(result.output, HasSubstr(expected_error));
  }
}

}  // namespace
}  // namespace allot::test
