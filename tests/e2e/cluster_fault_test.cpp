#include <absl/strings/str_replace.h>

#include <format>

#include "tests/e2e/coordinator_fixture.h"
#include "tests/sim/check/limit_history.h"
#include "tests/support/cluster_deployment.h"
#include "tests/support/load_generator.h"

// A cluster under load while its coordinators and etcd nodes stop, crash or are partitioned.
namespace allot::test {
namespace {

using namespace std::chrono_literals;
using ResponseKind = LoadGenerator::Response::Kind;

constexpr int kTrafficKeyCount = 16;
constexpr int kStrictRate = 20;
constexpr int kStrictBurst = 8;
constexpr int kStoredTokens = 100'000;

Json make_fail_closed_budget(Json budget) {
  budget.update({{"per_key", true}, {"on_outage", "deny"}});
  return budget;
}

check::Micros to_micros(LoadGenerator::Clock::time_point time) {
  return std::chrono::duration_cast<check::Micros>(time.time_since_epoch());
}

// Background checks from every agent on keys of one budget, spread over the shards.
class BudgetTraffic {
 public:
  BudgetTraffic(const ClusterDeployment& cluster, const std::string& name, const Json& budget,
                int cost = 1)
      : queries(make_queries_across_shards(name, kTrafficKeyCount)), cost_(cost) {
    cluster.put_budget(name, budget);
    StringList queries_with_cost = queries;
    for (std::string& query : queries_with_cost) query += std::format("&cost={}", cost);
    for (const AgentServer& agent : cluster.agents) loads_.emplace_back(agent, queries_with_cost);
  }

  // Waits until every key has had another allowed check that was not degraded.
  [[nodiscard]] bool wait_for_allowed_keys() const {
    return wait_until([this, since = LoadGenerator::Clock::now()] {
      return get_admissions(since).size() == queries.size();
    });
  }

  [[nodiscard]] bool wait_for_response(ResponseKind kind) const {
    return wait_until([this, kind, since = LoadGenerator::Clock::now()] {
      return std::ranges::all_of(loads_, [&](const LoadGenerator& load) {
        return std::ranges::count(load.get_responses(since), kind, &LoadGenerator::Response::kind) >
               0;
      });
    });
  }

  void stop() {
    for (LoadGenerator& load : loads_) {
      load.stop();
      EXPECT_EQ(load.unexpected_status_count + load.dropped_count, 0) << "every check is answered";
    }
  }

  [[nodiscard]] std::size_t count_responses(ResponseKind kind) const {
    std::size_t sum = 0;
    for (const LoadGenerator& load : loads_)
      sum += std::ranges::count(load.get_responses(), kind, &LoadGenerator::Response::kind);
    return sum;
  }

  // Returns the allowed checks sent at or after `since`, by query.
  [[nodiscard]] std::map<std::string, std::vector<check::Admission>> get_admissions(
      LoadGenerator::Clock::time_point since = {}) const {
    std::map<std::string, std::vector<check::Admission>> all;
    for (const LoadGenerator& load : loads_) {
      for (const auto& [query, kind, sent, received] : load.get_responses(since)) {
        if (kind == ResponseKind::kAllowed)
          all[queries[query]].push_back({to_micros(sent), to_micros(received), cost_});
      }
    }
    return all;
  }

  // Expects the allowed checks of each key to stay within `burst` + `rate` * T in every interval.
  void expect_within_limit(double rate, double burst) const {
    const check::LimitHistory limit{.intervals = {{.limit = rate, .burst = burst}}};
    for (const auto& [query, admissions] : get_admissions())
      EXPECT_EQ(check::compute_excess(limit, admissions), 0) << query;
  }

  const StringList queries;

 private:
  double cost_;
  std::deque<LoadGenerator> loads_;
};

// Three etcd nodes, three coordinators and two agents. TearDown() verifies that the overloaded
// buckets stayed within B + R*T, no persisted bucket refilled, and every check was answered.
class LoadedClusterTest : public testing::Test {
 protected:
  explicit LoadedClusterTest(EtcdConfig etcd = {.node_count = 3}, bool use_proxies = false)
      : cluster_({.etcd = std::move(etcd), .agent_count = 2, .use_proxies = use_proxies}) {}

  void SetUp() override {
    cluster_.put_budget(
        "probe", make_fail_closed_budget({{"limit", kStoredTokens}, {"enforcement", "exact"}}));
    cluster_.put_budget("spent", make_fail_closed_budget({{"limit", 5}, {"per", "7d"}}));
    ASSERT_EQ(cluster_.agents[0].count_allowed_queries(spent_, 5), spent_.size());
    ASSERT_TRUE(wait_for_recovery());
    for (const MemberServer& coordinator : cluster_.coordinators)
      EXPECT_GT(coordinator.read_metric("allot_lease_requests_total"), kTrafficKeyCount);
  }

  void TearDown() override {
    EXPECT_TRUE(wait_for_recovery());
    for (BudgetTraffic* traffic : {&strict_, &stored_, &fallback_}) traffic->stop();
    EXPECT_EQ(strict_.count_responses(ResponseKind::kDegraded) +
                  stored_.count_responses(ResponseKind::kDegraded),
              0);
    EXPECT_EQ(fallback_.count_responses(ResponseKind::kOutage), 0);
    strict_.expect_within_limit(kStrictRate, kStrictBurst);
    EXPECT_EQ(cluster_.agents[1].count_allowed_queries(spent_), 0);
    for (const auto& [query, admissions] : stored_.get_admissions())
      expect_remaining_tokens(query, kStoredTokens - std::ssize(admissions));
  }

  void expect_remaining_tokens(const std::string& query, std::int64_t max_tokens) {
    const AgentServer& agent = cluster_.agents[0];
    EXPECT_EQ(agent.count_allowed_queries({query}, max_tokens + 1), 0) << query << " has refilled";
    const std::int64_t min_tokens = max_tokens - tolerated_loss_;
    EXPECT_TRUE(
        wait_until([&] { return agent.count_allowed_queries({query}, min_tokens) == 1; }, 8s))
        << query << " should have " << min_tokens << ": " << agent.check(query + "&peek=true").body;
  }

  // A crash may lose 1% of a persisted bucket, plus its leased tokens.
  void tolerate_crash_loss() { tolerated_loss_ += kStoredTokens / 50; }

  // Waits until every shard's owner answers every agent.
  [[nodiscard]] bool wait_for_recovery() const {
    const auto is_served = [&](const AgentServer& agent) {
      return wait_until([&] { return agent.count_allowed_queries(probes_) == probes_.size(); });
    };
    return std::ranges::all_of(cluster_.agents, is_served) && strict_.wait_for_allowed_keys() &&
           stored_.wait_for_allowed_keys() && fallback_.wait_for_allowed_keys();
  }

  [[nodiscard]] bool wait_for_catalog_updates() const {
    return std::ranges::all_of(cluster_.coordinators, [&](const MemberServer& coordinator) {
      const std::string budget = Json{{"limit", ++update_count_}}.dump();
      return wait_until([&] {
        return coordinator.send_request("PUT", "/v1/budgets/changing", budget).status / 100 == 2;
      });
    });
  }

  // Waits until the coordinators count at least `min_tokens` and at most `max_tokens` as used by
  // the key of each of `queries`.
  void expect_used_tokens(const StringList& queries, int min_tokens, int max_tokens) const {
    for (const std::string& query : queries) {
      const std::string target =
          "/v1/budgets/" + absl::StrReplaceAll(query, {{"budget=", ""}, {"&", "/usage?"}});
      Json usage;
      ASSERT_TRUE(wait_until([&] {
        usage = cluster_.coordinators[0].get(target).parse_json();
        return usage.at("used") >= min_tokens && usage.at("used") <= max_tokens;
      })) << target
          << ' ' << usage;
    }
  }

  // A charge counts exactly once, whereas a check that is retried after a timeout may spend twice.
  void charge_each_key(const StringList& queries, int cost) const {
    // A check waits for a new budget to reach the agent.
    std::ignore = cluster_.agents[0].check_with_retry(queries.front() + "&peek=true");
    for (const std::string& query : queries) {
      const std::string target = std::format("/v1/charge?{}&cost={}", query, cost);
      ASSERT_EQ(cluster_.agents[0].send_request("POST", target).status, 200) << target;
    }
  }

  using CoordinatorFault = std::function<void(MemberServer&)>;
  void fail_each_coordinator(const CoordinatorFault& inject_fault, const CoordinatorFault& repair) {
    for (MemberServer& coordinator : cluster_.coordinators) {
      ASSERT_GT(coordinator.read_shard_count(), 0);
      inject_fault(coordinator);
      tolerate_crash_loss();
      ASSERT_TRUE(cluster_.wait_for_takeover(coordinator));
      ASSERT_TRUE(wait_for_recovery());
      repair(coordinator);
      ASSERT_TRUE(wait_for_catalog_updates());
    }
  }

  using EtcdFault = std::function<void(std::size_t)>;
  void fail_each_etcd_node(const EtcdFault& inject_fault, const EtcdFault& repair) {
    for (std::size_t node = 0; node < cluster_.etcd.size(); ++node) {
      inject_fault(node);
      tolerate_crash_loss();  // A slow election may expire the member sessions.
      ASSERT_TRUE(wait_for_catalog_updates());
      ASSERT_TRUE(wait_for_recovery());
      repair(node);
      cluster_.etcd.wait_until_ready();
    }
  }

  ClusterDeployment cluster_;
  BudgetTraffic strict_{cluster_, "strict",
                        make_fail_closed_budget({{"limit", kStrictRate}, {"burst", kStrictBurst}})};
  BudgetTraffic stored_{cluster_, "stored",
                        make_fail_closed_budget({{"limit", 0}, {"burst", kStoredTokens}})};
  BudgetTraffic fallback_{cluster_, "lenient", {{"limit", 1000}, {"per_key", true}}};

 private:
  const StringList probes_ = make_queries_across_shards("probe", 64);
  const StringList spent_ = make_queries_across_shards("spent", 64);
  std::int64_t tolerated_loss_ = 0;
  mutable int update_count_ = 0;
};

struct ProxiedClusterTest : LoadedClusterTest {
  ProxiedClusterTest() : LoadedClusterTest({.node_count = 3}, true) {}
};

struct ProxiedEtcdTest : LoadedClusterTest {
  ProxiedEtcdTest()
      : LoadedClusterTest({.node_count = 3,
                           .flags = {"--heartbeat-interval=50", "--election-timeout=500"},
                           .use_proxies = true}) {}

  // Returns the latest revision that `node` has applied.
  [[nodiscard]] std::int64_t read_revision(std::size_t node) const {
    const Json status = Json::parse(cluster_.etcd.call_gateway(node, "maintenance/status", "{}"));
    return std::stoll(status.at("header").at("revision").get<std::string>());
  }
};

TEST_F(LoadedClusterTest, SurvivesCrashOfEachCoordinator) {
  fail_each_coordinator([](MemberServer& victim) { victim.stop(SIGKILL); },
                        [](MemberServer& victim) { victim.start(); });
}

TEST_F(ProxiedClusterTest, SurvivesPauseOfEachCoordinator) {
  // `victim` resumes without access to etcd, so it cannot learn that it has lost its shards. It is
  // the only coordinator that `new_agent` can reach.
  const auto resume = [&](MemberServer& victim) {
    for (MemberServer& other : cluster_.coordinators) {
      if (&other != &victim) other.block_agent_traffic();
    }
    victim.block_etcd_traffic();
    AgentServer new_agent(victim.get_url(), {});
    new_agent.start("/healthz");
    victim.get_process().send_signal(SIGCONT);
    EXPECT_THAT(victim.get("/readyz"), is_problem(503, "disconnected from etcd"));
    EXPECT_TRUE(new_agent.wait_for_log("disconnected from its cluster"));
    for (const std::string& probe : make_queries_across_shards("probe", 64))
      EXPECT_NE(new_agent.check(probe).status, 200);
    for (MemberServer& coordinator : cluster_.coordinators) coordinator.unblock_traffic();
  };
  fail_each_coordinator([](MemberServer& victim) { victim.get_process().send_signal(SIGSTOP); },
                        [&, first = true](MemberServer& victim) mutable {
                          std::exchange(first, false) ? resume(victim)
                                                      : victim.get_process().send_signal(SIGCONT);
                        });
}

TEST_F(ProxiedClusterTest, SurvivesEachCoordinatorLosingEtcd) {
  fail_each_coordinator(&MemberServer::block_etcd_traffic, [](MemberServer& victim) {
    EXPECT_THAT(victim.send_request("PUT", "/v1/budgets/lost", R"({"limit": 1})"),
                is_problem(503, "etcd"));
    victim.unblock_traffic();
  });
  EXPECT_EQ(cluster_.coordinators[0].get("/v1/budgets/lost").status, 404);
}

TEST_F(ProxiedClusterTest, UnreachableCoordinatorCausesOutageOnlyInItsShards) {
  for (MemberServer& victim : cluster_.coordinators) {
    victim.block_agent_traffic();
    tolerate_crash_loss();
    EXPECT_TRUE(strict_.wait_for_response(ResponseKind::kOutage));
    EXPECT_TRUE(strict_.wait_for_response(ResponseKind::kAllowed));
    victim.unblock_traffic();
    ASSERT_TRUE(wait_for_recovery());
  }
}

TEST_F(ProxiedEtcdTest, SurvivesIsolationPauseAndCrashOfEachEtcdNode) {
  EtcdCluster& etcd = cluster_.etcd;
  const auto isolate = [&](std::size_t node) {
    etcd.isolate_node(node);
    ASSERT_TRUE(wait_for_catalog_updates());
    EXPECT_LT(read_revision(node), read_revision((node + 1) % etcd.size()));
  };
  fail_each_etcd_node(isolate, [&](std::size_t) { etcd.heal_partition(); });
  fail_each_etcd_node(std::bind_front(&EtcdCluster::pause_node, &etcd),
                      std::bind_front(&EtcdCluster::resume_node, &etcd));
  fail_each_etcd_node(std::bind_front(&EtcdCluster::kill_node, &etcd),
                      std::bind_front(&EtcdCluster::restart_node, &etcd));
}

TEST_F(LoadedClusterTest, RevokedLeasesOrLostQuorumCauseOutage) {
  // Some etcd releases revoke every lease when a paused former leader resumes.
  const Json leases = Json::parse(cluster_.etcd.call_gateway(0, "lease/leases", "{}")).at("leases");
  for (const Json& lease : leases) cluster_.etcd.call_gateway(0, "lease/revoke", lease.dump());
  tolerate_crash_loss();
  for (const Server& coordinator : cluster_.coordinators)
    EXPECT_TRUE(coordinator.wait_for_log("etcd has ended its session"));
  ASSERT_TRUE(wait_for_recovery());

  cluster_.etcd.kill_node(0);
  cluster_.etcd.kill_node(1);
  tolerate_crash_loss();
  EXPECT_TRUE(strict_.wait_for_response(ResponseKind::kOutage));
  EXPECT_TRUE(fallback_.wait_for_response(ResponseKind::kDegraded));
  for (const MemberServer& coordinator : cluster_.coordinators) {
    EXPECT_THAT(coordinator.send_request("PUT", "/v1/budgets/lost", R"({"limit": 1})"),
                is_problem(503, "etcd"));
    EXPECT_TRUE(wait_until([&] { return coordinator.get("/readyz").status == 503; }));
    EXPECT_EQ(coordinator.get("/v1/budgets/strict").status, 200);
  }
  cluster_.etcd.restart_node(0);
  EXPECT_TRUE(wait_for_catalog_updates());
}

TEST_F(LoadedClusterTest, RollingAndFullRestartsPreserveState) {
  cluster_.put_budget("slots", make_fail_closed_budget({{"limit", 1}, {"kind", "concurrency"}}));
  // It refills in under kLeaseTtl, so only a handover preserves its buckets that have no debt.
  BudgetTraffic fast(cluster_, "fast", make_fail_closed_budget({{"limit", 25}, {"burst", 100}}),
                     20);
  // Its buckets are never leased, so they must lose nothing even if a lease recall times out.
  cluster_.put_budget(
      "exact", make_fail_closed_budget({{"limit", 0}, {"burst", 1000}, {"enforcement", "exact"}}));
  const StringList exact = make_queries_across_shards("exact", 64);
  ASSERT_NO_FATAL_FAILURE(charge_each_key(exact, 400));
  ASSERT_NO_FATAL_FAILURE(expect_used_tokens(exact, 400, 400));
  const AgentServer& holder = cluster_.agents[0];
  const AgentServer& other_agent = cluster_.agents[1];
  const StringList permit_queries = make_queries_across_shards("slots", kTrafficKeyCount);
  StringList tickets;
  for (const std::string& query : permit_queries)
    tickets.push_back(holder.check_with_retry(query).parse_json().at("ticket"));

  for (MemberServer& coordinator : cluster_.coordinators) {
    const StringList emptied =
        make_queries_across_shards("fast", kTrafficKeyCount, std::format("a{}", coordinator.port));
    const StringList full =
        make_queries_across_shards("fast", kTrafficKeyCount, std::format("b{}", coordinator.port));
    ASSERT_TRUE(fast.wait_for_allowed_keys());
    ASSERT_EQ(holder.count_allowed_queries(emptied, 100), emptied.size());
    // This debt takes over an hour to refill, so the keys stay empty however slow the handover is.
    constexpr int kDebt = 100'000;
    ASSERT_NO_FATAL_FAILURE(charge_each_key(emptied, kDebt));
    ASSERT_NO_FATAL_FAILURE(expect_used_tokens(emptied, kDebt / 2, kDebt + 100));
    ASSERT_EQ(coordinator.stop(), 0);
    ASSERT_TRUE(cluster_.wait_for_takeover(coordinator) && wait_for_recovery());
    ASSERT_TRUE(fast.wait_for_allowed_keys());
    EXPECT_EQ(other_agent.count_allowed_queries(emptied), 0);
    EXPECT_EQ(other_agent.count_allowed_queries(full, 100), full.size());
    EXPECT_EQ(other_agent.count_allowed_queries(permit_queries), 0);
    coordinator.start();
    ASSERT_TRUE(cluster_.wait_for_balance());
  }
  EXPECT_EQ(other_agent.count_allowed_queries(permit_queries), 0);
  for (std::size_t n = 0; n < permit_queries.size(); ++n) {
    EXPECT_EQ(holder.post("/v1/settle", {{"ticket", tickets[n]}}).status, 200);
    ASSERT_TRUE(wait_until([&] { return other_agent.check(permit_queries[n]).status == 200; }))
        << permit_queries[n];
  }

  for (MemberServer& coordinator : cluster_.coordinators)
    coordinator.get_process().send_signal(SIGTERM);
  for (MemberServer& coordinator : cluster_.coordinators)
    EXPECT_EQ(coordinator.get_process().wait_for_exit(), 0);
  EXPECT_TRUE(strict_.wait_for_response(ResponseKind::kOutage));
  for (std::size_t node = 0; node < cluster_.etcd.size(); ++node) cluster_.etcd.restart_node(node);
  cluster_.etcd.wait_until_ready();
  cluster_.start_coordinators();
  EXPECT_TRUE(wait_for_catalog_updates());

  EXPECT_TRUE(fast.wait_for_allowed_keys());
  fast.stop();
  fast.expect_within_limit(25, 100);
  expect_used_tokens(exact, 400, 400);

  // On a slow machine, a lease recall may time out. That can cost a leased bucket as much as a
  // crash.
  for (const MemberServer& coordinator : cluster_.coordinators) {
    const std::string log = coordinator.read_log();
    for (std::size_t at = 0; (at = log.find("leases still out", at + 1)) != std::string::npos;)
      tolerate_crash_loss();
  }
}

}  // namespace
}  // namespace allot::test
