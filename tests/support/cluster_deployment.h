#pragma once

#include "tests/support/etcd_cluster.h"
#include "tests/support/standalone_deployment.h"
#include "tests/support/tcp_proxy.h"

namespace allot::test {

struct ClusterConfig {
  EtcdConfig etcd;
  int coordinator_count = 3;
  int agent_count = 0;
  bool use_proxies = false;  // Allows blocking a coordinator's traffic. Not with TLS.
  StringList coordinator_flags;
  StringList agent_flags;
};

// Returns check queries for `count` keys of `budget` in evenly spaced shards. Each key starts with
// `key_prefix`.
StringList make_queries_across_shards(const std::string& budget, std::uint32_t count,
                                      const std::string& key_prefix = "k");

// A cluster coordinator process. The test's own requests bypass its proxies.
class MemberServer : public Server {
 public:
  // Does not start the process.
  MemberServer(const EtcdCluster& etcd, bool use_proxies, StringList extra_flags);

  // Returns the URL that agents and other coordinators connect to.
  [[nodiscard]] std::string get_advertised_url() const {
    return inbound_proxy_ ? inbound_proxy_->get_url() : get_url();
  }
  // Returns the number of shards that it serves, according to its log.
  [[nodiscard]] int read_shard_count() const;

  // These require `use_proxies`.
  void block_etcd_traffic();
  void block_agent_traffic() { inbound_proxy_.value().block_traffic(); }
  void unblock_traffic();

 private:
  std::optional<TcpProxy> inbound_proxy_;
  std::deque<TcpProxy> etcd_proxies_;
};

// Running etcd nodes, coordinators and agents. The constructor waits until the shards are balanced.
class ClusterDeployment : public AgentGroup {
 public:
  explicit ClusterDeployment(ClusterConfig config = {});

  // Adds a coordinator with `flags` and the config's coordinator_flags, without starting it.
  MemberServer& add_coordinator(const StringList& flags = {});
  // Starts all the coordinators at once, and returns when they are ready.
  void start_coordinators();
  // Starts an agent with `flags` and the config's agent_flags, and waits until it is ready. `urls`
  // defaults to every coordinator, rotated by one for each agent.
  AgentServer& add_agent(StringList flags = {}, std::string urls = "");
  // Uses the first coordinator. Throws unless the budget is accepted.
  void put_budget(const std::string& name, const Json& budget) const {
    upload_budget(coordinators.front(), name, budget);
  }
  // Waits until the shards are balanced over all coordinators except `excluded`.
  [[nodiscard]] bool wait_for_balance(const MemberServer* excluded = nullptr) const;
  // Waits until the coordinators other than `excluded` serve all shards, balanced or not.
  [[nodiscard]] bool wait_for_takeover(const MemberServer& excluded) const;

  TempDir directory;
  EtcdCluster etcd;
  std::deque<MemberServer> coordinators;

 private:
  [[nodiscard]] std::vector<int> read_shard_counts(const MemberServer* excluded) const;

  ClusterConfig config_;
};

}  // namespace allot::test
