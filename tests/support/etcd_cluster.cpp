#include "tests/support/etcd_cluster.h"

#include <absl/strings/str_join.h>
#include <gtest/gtest.h>

#include <format>

#include "common/http/client.h"
#include "tests/support/api_client.h"

namespace allot::test {
namespace {

// Signs `certificate` again, with this extendedKeyUsage.
void restrict_key_usage(const Certificate& certificate, const std::string& key_usage) {
  const CommandResult result = run_command(
      {"openssl", "req", "-x509", "-days", "2", "-subj", "/CN=allot-test-etcd", "-addext",
       "subjectAltName=IP:127.0.0.1", "-addext", "extendedKeyUsage=" + key_usage, "-key",
       certificate.key_file, "-out", certificate.cert_file});
  if (result.status != 0) throw std::runtime_error("openssl failed: " + result.output);
}

}  // namespace

EtcdCluster::EtcdCluster(EtcdConfig config)
    : config_(std::move(config)), nodes_(config_.node_count) {
  if (config_.tls) {
    server_certificate_ = make_certificate(directory_, "etcd", "IP:127.0.0.1");
    if (!config_.server_key_usage.empty())
      restrict_key_usage(server_certificate_, config_.server_key_usage);
    client_certificate_ = make_certificate(directory_, "client", "DNS:client");
    // etcd's gateway connects to its own node with the node's certificate.
    directory_.write_file("trusted", read_file(server_certificate_.cert_file) +
                                         read_file(client_certificate_.cert_file));
  }
  for (Node& node : nodes_) {
    node.port = allocate_port();
    node.peer_port = allocate_port();
    if (config_.use_proxies) node.proxy.emplace(node.peer_port, std::chrono::milliseconds(2));
    node.peer_url =
        std::format("http://127.0.0.1:{}", node.proxy ? node.proxy->get_port() : node.peer_port);
  }
  for (std::size_t node = 0; node < nodes_.size(); ++node) restart_node(node);
  wait_until_ready();
}

EtcdCluster::~EtcdCluster() {
  if (!testing::Test::HasFailure() && std::uncaught_exceptions() == 0) return;
  for (std::size_t node = 0; node < nodes_.size(); ++node) {
    const std::string log = read_file(get_log_file(node));
    std::cerr << "--- etcd at " << get_url(node) << ":\n"
              << log.substr(log.size() - std::min<std::size_t>(log.size(), 2000));
  }
}

std::string EtcdCluster::get_url(std::size_t node) const {
  return std::format("{}://127.0.0.1:{}", config_.tls ? "https" : "http", get_port(node));
}

std::string EtcdCluster::get_urls() const {
  StringList urls;
  for (std::size_t node = 0; node < nodes_.size(); ++node) urls.push_back(get_url(node));
  return absl::StrJoin(urls, ",");
}

std::string EtcdCluster::get_data_directory(std::size_t node) const {
  return directory_.get_path(std::to_string(node));
}

std::string EtcdCluster::get_log_file(std::size_t node) const {
  return get_data_directory(node) + ".log";
}

StringList EtcdCluster::build_command(std::size_t node) const {
  StringList peers;
  for (const Node& peer : nodes_)
    peers.push_back(std::format("n{}={}", peers.size(), peer.peer_url));
  StringList arguments{
      "etcd",
      std::format("--name=n{}", node),
      "--data-dir=" + get_data_directory(node),
      "--listen-client-urls=" + get_url(node),
      "--advertise-client-urls=" + get_url(node),
      std::format("--listen-peer-urls=http://127.0.0.1:{}", nodes_[node].peer_port),
      "--initial-advertise-peer-urls=" + nodes_[node].peer_url,
      "--initial-cluster=" + absl::StrJoin(peers, ",")};
  // A single node has no peers, so short election timeouts are safe and speed up its start.
  if (nodes_.size() == 1)
    arguments.insert(arguments.end(), {"--heartbeat-interval=10", "--election-timeout=100"});
  if (config_.tls) {
    arguments.insert(arguments.end(),
                     {"--cert-file=" + server_certificate_.cert_file,
                      "--key-file=" + server_certificate_.key_file, "--client-cert-auth",
                      "--trusted-ca-file=" + directory_.get_path("trusted")});
  }
  arguments.insert(arguments.end(), config_.flags.begin(), config_.flags.end());
  return arguments;
}

void EtcdCluster::kill_node(std::size_t node) {
  nodes_.at(node).process.reset();
  nodes_[node].serving = false;
}

void EtcdCluster::pause_node(std::size_t node) {
  nodes_.at(node).process.value().send_signal(SIGSTOP);
  nodes_[node].serving = false;
}

void EtcdCluster::resume_node(std::size_t node) {
  nodes_.at(node).process.value().send_signal(SIGCONT);
  nodes_[node].serving = true;
}

void EtcdCluster::restart_node(std::size_t node) {
  nodes_.at(node).process.emplace(build_command(node), get_log_file(node));
  nodes_[node].serving = true;
}

// Each peer request contains the sender's URL, which identifies the node's outbound connections.
void EtcdCluster::isolate_node(std::size_t node) {
  for (Node& peer : nodes_) peer.proxy.value().block_matching_traffic(nodes_.at(node).peer_url);
  nodes_[node].proxy->block_traffic();
}

void EtcdCluster::heal_partition() {
  for (Node& node : nodes_) node.proxy.value().unblock_traffic();
}

void EtcdCluster::wait_until_ready() const {
  for (std::size_t node = 0; node < nodes_.size(); ++node) {
    const auto is_ready = [&] {
      if (!config_.gateway_available) return !send_request(node, "GET", "/health").empty();
      return !call_gateway(node, "kv/range", R"({"key":"AA=="})").empty();
    };
    if (!nodes_[node].serving || wait_until(is_ready)) continue;
    throw std::runtime_error("etcd did not become ready:\n" + read_file(get_log_file(node)));
  }
}

std::size_t EtcdCluster::wait_for_leader() const {
  std::size_t node = 0;
  const bool found = wait_until([&] {
    node = (node + 1) % nodes_.size();
    if (!nodes_[node].serving) return false;
    const Json status = Json::parse(call_gateway(node, "maintenance/status", "{}"));
    return status.at("leader") == status.at("header").at("member_id");
  });
  if (!found) throw std::runtime_error("etcd has no leader");
  return node;
}

std::string EtcdCluster::call_gateway(std::size_t node, const std::string& path,
                                      const std::string& json) const {
  return send_request(node, "POST", "/v3/" + path, json);
}

int EtcdCluster::count_requests(std::size_t node, const std::string& method) const {
  const std::string metrics = send_request(node, "GET", "/metrics");
  const std::size_t offset =
      metrics.find(std::format(R"(grpc_server_started_total{{grpc_method="{}")", method));
  if (offset == std::string::npos) throw std::runtime_error("etcd has no metric for " + method);
  return std::stoi(metrics.substr(metrics.find(' ', offset)));
}

std::string EtcdCluster::send_request(std::size_t node, const std::string& method,
                                      const std::string& target, const std::string& body) const {
  const auto tls = config_.tls
                       ? net::TlsContext::make_client(get_ca_file(), client_certificate_.cert_file,
                                                      client_certificate_.key_file)
                       : nullptr;
  http::Client client(net::Url::parse(get_url(node)), tls);
  const http::Client::Reply reply =
      client.send({method, target, body, {}, std::chrono::seconds(2)});
  if (reply.status != 200) throw std::runtime_error("etcd answered " + reply.body);
  return reply.body;
}

}  // namespace allot::test
