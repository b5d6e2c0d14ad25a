#pragma once

#include <deque>

#include "tests/support/certificate.h"
#include "tests/support/process.h"
#include "tests/support/tcp_proxy.h"

namespace allot::test {

struct EtcdConfig {
  std::size_t node_count = 1;
  bool tls = false;               // Also requires client certificates.
  StringList flags;               // For every node.
  bool use_proxies = false;       // Between the nodes, for isolate_node().
  std::string server_key_usage;   // If set, the extendedKeyUsage of the nodes' certificate.
  bool gateway_available = true;  // If false, readiness is read from /health.
};

// Real etcd nodes on loopback. The constructor waits until they are ready. A node keeps its ports
// and data across restarts. The tail of each log is printed if the test has failed.
class EtcdCluster {
 public:
  explicit EtcdCluster(EtcdConfig config = {});
  ~EtcdCluster();

  [[nodiscard]] std::size_t size() const { return nodes_.size(); }
  [[nodiscard]] pid_t get_pid(std::size_t node) const {
    return nodes_.at(node).process.value().get_pid();
  }
  [[nodiscard]] int get_port(std::size_t node) const { return nodes_.at(node).port; }
  [[nodiscard]] std::string get_url(std::size_t node) const;
  // Returns the URLs of all nodes, separated by commas.
  [[nodiscard]] std::string get_urls() const;
  [[nodiscard]] const std::string& get_ca_file() const { return server_certificate_.cert_file; }
  [[nodiscard]] const Certificate& get_client_certificate() const { return client_certificate_; }
  [[nodiscard]] std::string get_data_directory(std::size_t node) const;

  void kill_node(std::size_t node);
  void pause_node(std::size_t node);
  void resume_node(std::size_t node);
  // Kills `node` first if it is running. Like resume_node(), it does not wait for readiness.
  void restart_node(std::size_t node);
  // Partitions `node` from its peers, but not from clients. These require `use_proxies`.
  void isolate_node(std::size_t node);
  void heal_partition();
  // Waits until every node that is neither killed nor paused serves reads. Throws on timeout.
  void wait_until_ready() const;
  // Returns the leader's index. Throws if none is elected within kTestTimeout.
  [[nodiscard]] std::size_t wait_for_leader() const;

  // Posts to the JSON gateway, at a path such as "kv/range". Throws unless the reply is 200.
  std::string call_gateway(std::size_t node, const std::string& path,
                           const std::string& json) const;
  // Returns the number of gRPC requests for `method`, such as "Compact", that `node` has received.
  [[nodiscard]] int count_requests(std::size_t node, const std::string& method) const;

 private:
  struct Node {
    int port = 0;
    int peer_port = 0;
    std::optional<TcpProxy> proxy;
    std::string peer_url;
    bool serving = false;
    std::optional<Process> process;
  };

  // Throws unless the reply is 200.
  std::string send_request(std::size_t node, const std::string& method, const std::string& target,
                           const std::string& body = "") const;
  [[nodiscard]] StringList build_command(std::size_t node) const;
  [[nodiscard]] std::string get_log_file(std::size_t node) const;

  EtcdConfig config_;
  TempDir directory_;
  Certificate server_certificate_;
  Certificate client_certificate_;
  std::deque<Node> nodes_;
};

}  // namespace allot::test
