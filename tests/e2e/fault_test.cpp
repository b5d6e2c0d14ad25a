#include <gmock/gmock.h>
#include <sys/resource.h>

#include <filesystem>
#include <format>

#include "tests/support/load_generator.h"
#include "tests/support/tcp_proxy.h"

// Agents and a standalone coordinator under process, link and resource faults.
namespace allot::test {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kRatePerSecond = 100;
const Json kFailClosedBudget{{"limit", kRatePerSecond}, {"on_outage", "deny"}};

// Returns the upper bound on the checks that a budget of kRatePerSecond allows since `start`.
double compute_max_admissions(Clock::time_point start) {
  return kRatePerSecond * (1 + std::chrono::duration<double>(Clock::now() - start).count());
}

bool wait_for_more_admissions(const std::atomic<int>& count) {
  return wait_until([&count, target_count = count + 20] { return count >= target_count; });
}

std::string get_deny_reason(const AgentServer& agent, const std::string& query) {
  return agent.check(query).parse_json().value("reason", "");
}

void set_resource_limit(AgentServer& agent, decltype(RLIMIT_AS) resource, rlim_t max_value) {
  const rlimit limits{max_value, max_value};
  ASSERT_EQ(prlimit(agent.get_process().get_pid(), resource, &limits, nullptr), 0);
}

// Two overloaded agents on a budget that must never be exceeded. The first connects through
// `proxy`.
class FailClosedFleetTest : public testing::Test {
 protected:
  void SetUp() override {
    fleet.add_agent({}, proxy.get_url());
    fleet.add_agent({"--threads", "2"});
    fleet.put_budget("api", kFailClosedBudget);
    // Set after startup, whose duration would otherwise loosen the bound.
    start = Clock::now();
    for (const AgentServer& agent : fleet.agents) loads.emplace_back(agent, "budget=api");
    ASSERT_TRUE(wait_for_all_agents());
  }

  void TearDown() override {
    int allowed = 0;
    for (LoadGenerator& load : loads) {
      load.stop();
      allowed += load.allowed_count;
      EXPECT_EQ(load.degraded_count + load.unexpected_status_count, 0);
    }
    EXPECT_LE(allowed, compute_max_admissions(start));
  }

  bool wait_for_all_agents() {
    return fleet.wait_for_links() && wait_for_more_admissions(loads[0].allowed_count) &&
           wait_for_more_admissions(loads[1].allowed_count);
  }

  Clock::time_point start;
  StandaloneDeployment fleet{0};
  TcpProxy proxy{fleet.coordinator.port};
  std::deque<LoadGenerator> loads;
};

TEST_F(FailClosedFleetTest, LimitHoldsDuringPartition) {
  proxy.block_traffic();
  EXPECT_TRUE(
      wait_until([&] { return get_deny_reason(fleet.agents[0], "budget=api") == "outage"; }));
  EXPECT_TRUE(loads[0].wait_for_responses());
  EXPECT_TRUE(wait_for_more_admissions(loads[1].allowed_count));
  proxy.unblock_traffic();
  EXPECT_TRUE(wait_for_all_agents());
}

TEST_F(FailClosedFleetTest, LimitHoldsDuringPauses) {
  fleet.coordinator.get_process().send_signal(SIGSTOP);
  EXPECT_TRUE(fleet.agents[1].wait_for_metric("allot_coordinator_up", 0));
  EXPECT_TRUE(loads[1].wait_for_responses());
  fleet.coordinator.get_process().send_signal(SIGCONT);
  ASSERT_TRUE(wait_for_all_agents());

  fleet.agents[0].get_process().send_signal(SIGSTOP);
  EXPECT_TRUE(loads[1].wait_for_responses(1000));
  fleet.agents[0].get_process().send_signal(SIGCONT);
  EXPECT_TRUE(wait_for_all_agents());
}

TEST_F(FailClosedFleetTest, LimitHoldsDuringCrashes) {
  fleet.coordinator.stop(SIGKILL);
  fleet.coordinator.start();
  ASSERT_TRUE(wait_for_all_agents());

  fleet.agents[0].stop(SIGKILL);
  EXPECT_TRUE(wait_for_more_admissions(loads[1].allowed_count));
  fleet.agents[0].start();
  EXPECT_TRUE(wait_for_all_agents());
}

TEST(FaultTest, RollingRestartLosesNoRequestOrToken) {
  StandaloneDeployment fleet(2, {"--threads", "2"});
  constexpr int kBurst = 1'000'000;
  fleet.put_budget("b", {{"limit", 0}, {"burst", kBurst}, {"on_outage", "deny"}});
  std::deque<LoadGenerator> loads;
  for (int n = 0; n < 4; ++n) loads.emplace_back(fleet.agents[n % 2], "budget=b");
  for (Server* server :
       std::array<Server*, 3>{&fleet.agents[0], &fleet.coordinator, &fleet.agents[1]}) {
    for (const LoadGenerator& load : loads)
      ASSERT_TRUE(wait_for_more_admissions(load.allowed_count));
    ASSERT_EQ(server->stop(), 0);
    server->start();
    ASSERT_TRUE(fleet.wait_for_links());
  }
  int remaining = kBurst;
  for (LoadGenerator& load : loads) {
    load.stop();
    remaining -= load.allowed_count;
    EXPECT_EQ(load.unexpected_status_count, 0);
    EXPECT_LE(load.dropped_count, 1) << "only an idle connection's close may cross a request";
  }
  const auto is_allowed = [&](int cost) {
    return fleet.agents[0].check(std::format("budget=b&cost={}", cost)).status == 200;
  };
  EXPECT_TRUE(wait_until([&] { return is_allowed(remaining); }));
  EXPECT_FALSE(is_allowed(1));
}

TEST(FaultTest, CleanAgentStopIsNotLoggedAsDropped) {
  StandaloneDeployment fleet(1);
  EXPECT_EQ(fleet.agents[0].stop(), 0);
  EXPECT_TRUE(fleet.coordinator.wait_for_log(") left"));
  EXPECT_EQ(fleet.coordinator.read_log().find("dropped"), std::string::npos);
}

TEST(FaultTest, SigtermAnswersWaitingAndPipelinedChecks) {
  StandaloneDeployment fleet(1);
  fleet.put_budget("paced", {{"limit", 1}, {"per", "50s"}});
  fleet.put_budget("quiet", {{"limit", 1}, {"per_key", true}});
  AgentServer& agent = fleet.agents[0];
  ASSERT_EQ(fleet.count_allowed_checks(1, "budget=paced"), 1);
  RawClient client = agent.connect();
  client.send_bytes(HttpRequest{.target = "/v1/check?budget=paced&wait_ms=60000"}.to_bytes());
  ASSERT_TRUE(agent.wait_for_metric("allot_parked_checks", 1));
  std::string requests;
  for (int n = 0; n < 500; ++n) {
    requests += HttpRequest{.target = std::format("/v1/check?budget=quiet&key={}", n)}.to_bytes();
  }
  client.send_bytes(requests);
  agent.get_process().send_signal(SIGTERM);
  EXPECT_EQ(client.read_response().status, 429);
  for (int n = 0; n < 500; ++n) ASSERT_EQ(client.read_response().status, 200) << n;
  client.shutdown_write();
  EXPECT_EQ(agent.get_process().wait_for_exit(), 0);
  EXPECT_TRUE(wait_until([&] { return fleet.coordinator.read_metric("allot_agents") == 0; }));
}

TEST(FaultTest, OutageStaysNearLimitAndRecovers) {
  StandaloneDeployment fleet(0);
  const std::string urls =
      std::format("http://127.0.0.1:{},{}", allocate_port(), fleet.coordinator.get_url());
  fleet.put_budget("api", {{"limit", kRatePerSecond}});
  const auto start = Clock::now();
  std::deque<LoadGenerator> loads;
  for (int n = 0; n < 5; ++n) loads.emplace_back(fleet.add_agent({}, urls), "budget=api");
  ASSERT_TRUE(loads.back().wait_for_responses(500));
  fleet.coordinator.stop(SIGKILL);
  for (const LoadGenerator& load : loads)
    EXPECT_TRUE(wait_for_more_admissions(load.degraded_count));
  fleet.coordinator.start();
  EXPECT_TRUE(fleet.wait_for_links());
  int admitted = 0;
  for (LoadGenerator& load : loads) {
    load.stop();
    admitted += load.allowed_count + load.degraded_count;
    EXPECT_EQ(load.unexpected_status_count + load.dropped_count, 0);
  }
  EXPECT_LE(admitted, (2 * compute_max_admissions(start)) + kRatePerSecond + 5);
}

TEST(FaultTest, AgentStartsInOutageFromCacheOrBudgetsFile) {
  StandaloneDeployment fleet(1);
  const std::string file = fleet.directory.write_file(
      "budgets.yaml", "budgets:\n  b: {limit: 1, per: 1h, per_key: true, on_outage: allow}\n");
  const StringList from_file{"--budgets", file, "--expected-agents", "4"};
  StringList from_both = from_file;
  from_both.insert(from_both.end(), {"--data", fleet.directory.get_path("memory")});
  fleet.put_budget("b", {{"limit", 100}, {"per_key", true}, {"on_outage", "deny"}});
  fleet.coordinator.send_request("PUT", "/v1/budgets/b/overrides/vip", R"({"unlimited": true})");
  AgentServer& agent = fleet.add_agent(from_both);
  ASSERT_TRUE(wait_until(
      [&] { return std::filesystem::exists(fleet.directory.get_path("memory/catalog")); }));
  agent.stop(SIGKILL);
  agent.start();
  ASSERT_TRUE(fleet.wait_for_links());
  fleet.put_budget("late", {{"limit", 1}, {"on_outage", "deny"}});
  ASSERT_EQ(agent.check("budget=late").status, 200);
  const double fleet_size = agent.read_metric("allot_fleet_size");
  ASSERT_GE(fleet_size, 2);
  fleet.coordinator.stop(SIGKILL);
  ASSERT_EQ(agent.stop(), 0);

  agent.start();
  EXPECT_EQ(get_deny_reason(agent, "budget=b&key=k"), "outage");
  EXPECT_EQ(get_deny_reason(agent, "budget=late"), "outage");
  EXPECT_EQ(agent.check("budget=b&key=vip").status, 200);
  EXPECT_EQ(agent.read_metric("allot_fleet_size"), fleet_size);

  const AgentServer& new_agent = fleet.add_agent(from_file);
  EXPECT_EQ(new_agent.check("budget=b&key=k").parse_json()["degraded"], true);
  EXPECT_EQ(new_agent.read_metric("allot_fleet_size"), 4);
  fleet.coordinator.start();
  EXPECT_TRUE(
      wait_until([&] { return new_agent.check("budget=b&key=k").parse_json()["limit"] == 100; }));
}

TEST(FaultTest, AgentKeepsBudgetsFileUntilStoreHasBudgets) {
  StandaloneDeployment fleet(0);
  const std::string file =
      fleet.directory.write_file("budgets.yaml", "budgets: {b: {limit: 5, on_outage: allow}}");
  const AgentServer& agent = fleet.add_agent({"--budgets", file, "--expected-agents", "1"});
  ASSERT_TRUE(agent.wait_for_log("has no budgets"));
  EXPECT_EQ(agent.check("budget=b").status, 200);
  fleet.put_budget("b", {{"limit", 100}});
  EXPECT_TRUE(wait_until([&] { return agent.check("budget=b").parse_json()["limit"] == 100; }));
}

// One agent with --data, which has spent the quota of the key `spent`.
class StoreMismatchTest : public testing::Test {
 protected:
  void SetUp() override {
    fleet_.put_budget("quota", quota_);
    fleet_.add_agent({"--name", "edge-1", "--data", fleet_.directory.get_path("agent")},
                     other_coordinator_.get_url() + "," + fleet_.coordinator.get_url());
    ASSERT_TRUE(fleet_.wait_for_links());
    ASSERT_EQ(get_agent().check_with_retry("budget=quota&key=spent").status, 200);
  }

  AgentServer& get_agent() { return fleet_.agents.front(); }
  std::string write_budgets_file() {
    return fleet_.directory.write_file("budgets.json",
                                       Json{{"budgets", {{"quota", quota_}}}}.dump());
  }
  void expect_rejection_by(const Server& coordinator) {
    EXPECT_TRUE(get_agent().wait_for_metric("allot_store_mismatch", 1));
    EXPECT_GE(coordinator.read_metric("allot_agents_rejected"), 1);
    EXPECT_EQ(get_deny_reason(get_agent(), "budget=quota&key=spent"), "outage");
    EXPECT_EQ(
        coordinator.read_metric("allot_agents") + coordinator.read_metric("allot_agents_lost"), 0);
    EXPECT_EQ(coordinator.read_metric("allot_lease_requests_total"), 0);
  }
  void expect_original_store() {
    ASSERT_TRUE(fleet_.wait_for_links());
    EXPECT_EQ(get_agent().read_metric("allot_store_mismatch"), 0);
    EXPECT_EQ(get_agent().check_with_retry("budget=quota&key=spent").status, 429);
  }

  const Json quota_{{"limit", 1}, {"per", "7d"}, {"per_key", true}, {"on_outage", "deny"}};
  StandaloneDeployment fleet_{0};
  Server other_coordinator_{"allot-coordinator", {"--data", fleet_.directory.get_path("rival")}};
};

TEST_F(StoreMismatchTest, EmptyStoreIsAnOutageUntilOriginalReturns) {
  Server& coordinator = fleet_.coordinator;
  ASSERT_EQ(coordinator.stop(), 0);
  const StringList original_flags =
      std::exchange(coordinator.flags, {"--data", fleet_.directory.get_path("typo")});
  expect_rejection_by(coordinator.start());
  EXPECT_THAT(run_allotctl(coordinator.get_url(), {"agents"}).output,
              testing::ContainsRegex("edge-1 .* rejected"));

  // A later attempt resets the age of the row, and adds no line to either log.
  const auto get_row_age = [&] {
    return coordinator.get("/v1/agents")
        .parse_json()
        .at("rejected")
        .at(0)
        .at("silent_ms")
        .get<int>();
  };
  ASSERT_TRUE(wait_until([&, previous = 0]() mutable {
    const int age = get_row_age();
    return std::exchange(previous, age) > age;
  }));
  for (const std::string& log : {coordinator.read_log(), get_agent().read_log()}) {
    EXPECT_THAT(log, testing::ContainsRegex("error[^\n]*`allotctl adopt`"));
    EXPECT_EQ(log.find("allotctl adopt"), log.rfind("allotctl adopt"));
  }

  ASSERT_EQ(get_agent().stop(), 0);
  get_agent().start();
  expect_rejection_by(coordinator);
  ASSERT_EQ(coordinator.stop(), 0);
  coordinator.flags = original_flags;
  coordinator.start();
  expect_original_store();
}

TEST_F(StoreMismatchTest, AdoptionSurvivesRestartsAndMovesAgentOnce) {
  ASSERT_EQ(fleet_.coordinator.stop(), 0);
  upload_budget(other_coordinator_.start(), "quota", quota_);
  expect_rejection_by(other_coordinator_);
  ASSERT_EQ(get_agent().stop(), 0);
  EXPECT_THAT(run_allotctl(other_coordinator_.get_url(), {"adopt"}).output,
              testing::HasSubstr("rejecting 1 agent"));
  ASSERT_EQ(other_coordinator_.stop(), 0);
  other_coordinator_.start();
  get_agent().start();
  ASSERT_TRUE(fleet_.wait_for_links());
  EXPECT_EQ(get_agent().check_with_retry("budget=quota&key=spent").status, 200);

  ASSERT_EQ(other_coordinator_.stop(), 0);
  fleet_.coordinator.start();
  EXPECT_TRUE(get_agent().wait_for_metric("allot_store_mismatch", 1));
}

TEST_F(StoreMismatchTest, BudgetsFileStoreCreatedBeforeLastContactIsRejected) {
  const std::string contact_file = fleet_.directory.get_path("agent/store");
  other_coordinator_.flags.insert(other_coordinator_.flags.end(),
                                  {"--budgets", write_budgets_file()});
  other_coordinator_.start();
  // The first change may be a write that was scheduled before `other_coordinator_` started.
  for (int change = 0; change < 2; ++change) {
    ASSERT_TRUE(wait_until([&, before = read_file(contact_file)] {
      return get_agent().check("budget=quota&key=spent").status == 429 &&
             read_file(contact_file) != before;
    }));
  }
  get_agent().stop(SIGKILL);
  fleet_.coordinator.stop(SIGKILL);
  get_agent().start();
  expect_rejection_by(other_coordinator_);
}

TEST_F(StoreMismatchTest, BudgetsFileStoreCreatedAfterLastContactIsUsedOnlyIfOriginalIsDown) {
  ASSERT_EQ(get_agent().stop(), 0);
  other_coordinator_.flags.insert(other_coordinator_.flags.end(),
                                  {"--budgets", write_budgets_file()});
  other_coordinator_.start();
  get_agent().start();
  expect_original_store();

  ASSERT_EQ(other_coordinator_.stop(), 0);
  ASSERT_EQ(fleet_.coordinator.stop(), 0);
  ASSERT_TRUE(get_agent().wait_for_metric("allot_coordinator_up", 0));
  other_coordinator_.flags[1] = fleet_.directory.get_path("replacement");
  other_coordinator_.start();
  ASSERT_TRUE(fleet_.wait_for_links());
  EXPECT_EQ(other_coordinator_.read_metric("allot_agents"), 1);
}

TEST_F(StoreMismatchTest, AgentDataWithoutStoreIdIsNotReplacedByEmptyStore) {
  ASSERT_EQ(get_agent().stop(), 0);
  ASSERT_EQ(fleet_.coordinator.stop(), 0);
  // That leaves the directory as release 0.2.0 wrote it.
  ASSERT_TRUE(std::filesystem::remove(fleet_.directory.get_path("agent/store")));
  get_agent().start();
  expect_rejection_by(other_coordinator_.start());
  fleet_.coordinator.start();
  expect_original_store();
}

TEST(FaultTest, AgentRecoversFromDescriptorExhaustion) {
  StandaloneDeployment fleet(1);
  fleet.put_budget("b", {{"limit", 1000}});
  AgentServer& agent = fleet.agents[0];
  RawClient early = agent.connect();
  ASSERT_EQ(early.get("/v1/check?budget=b").status, 200);
  set_resource_limit(agent, RLIMIT_NOFILE, 40);
  std::deque<RawClient> idle_clients;
  for (int n = 0; n < 100; ++n) idle_clients.push_back(agent.connect());
  ASSERT_TRUE(agent.wait_for_log("Too many open files"));
  EXPECT_EQ(early.get("/v1/check?budget=b").status, 200);
  idle_clients.clear();
  EXPECT_EQ(agent.check("budget=b").status, 200);
}

TEST(FaultTest, PartialRequestsAndNewKeysStayWithinMemoryLimit) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer needs more memory than the cap";
#endif
  StandaloneDeployment fleet(1);
  fleet.put_budget("b", {{"limit", 1}, {"per", "1h"}, {"per_key", true}, {"max_keys", 100}});
  AgentServer& agent = fleet.agents[0];
  set_resource_limit(agent, RLIMIT_DATA, rlim_t{256} << 20);
  const rlimit descriptor_limit{4096, 4096};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &descriptor_limit), 0);

  const std::string large = HttpRequest{"POST",
                                        "/v1/check",
                                        std::string(128 << 10, ' '),
                                        {"X-Padding: " + std::string(60'000, 'x')}}
                                .to_bytes();
  std::deque<RawClient> idle_clients;
  for (int n = 0; n < 2000; ++n) {
    idle_clients.push_back(agent.connect());
    idle_clients.back().send_bytes(std::string_view(large).substr(0, large.size() - 1));
  }
  EXPECT_EQ(idle_clients.back().read_response().status, 503);

  RawClient client = agent.connect();
  Json last;
  for (int n = 0; n < 2000; ++n) {
    last = Json::parse(client.get(std::format("/v1/check?budget=b&key={:0512}", n)).body);
  }
  EXPECT_EQ(last["reason"], "overloaded");
  EXPECT_TRUE(agent.get_process().is_running());
}

}  // namespace
}  // namespace allot::test
