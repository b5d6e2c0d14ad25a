#include "tests/support/cluster_deployment.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <format>
#include <numeric>

#include "common/wire/shard.h"

namespace allot::test {
namespace {

// A cluster has a dozen proxies, so each polls less often than the default.
constexpr std::chrono::milliseconds kClusterProxyInterval(2);

StringList concatenate(StringList first, const StringList& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

bool covers_all_shards(const std::vector<int>& shard_counts) {
  return std::reduce(shard_counts.begin(), shard_counts.end()) == int{kShardCount};
}

}  // namespace

StringList make_queries_across_shards(const std::string& budget, std::uint32_t count,
                                      const std::string& key_prefix) {
  StringList queries;
  for (int n = 0; queries.size() < count; ++n) {
    const std::string key = key_prefix + std::to_string(n);
    if (compute_shard(compute_shard_seed(budget), key) == queries.size() * kShardCount / count)
      queries.push_back(std::format("budget={}&key={}", budget, key));
  }
  return queries;
}

MemberServer::MemberServer(const EtcdCluster& etcd, bool use_proxies, StringList extra_flags)
    : Server("allot-coordinator", std::move(extra_flags)) {
  if (!use_proxies) {
    flags.insert(flags.end(), {"--etcd", etcd.get_urls()});
    return;
  }
  StringList urls;
  for (std::size_t node = 0; node < etcd.size(); ++node)
    urls.push_back(
        etcd_proxies_.emplace_back(etcd.get_port(node), kClusterProxyInterval).get_url());
  inbound_proxy_.emplace(port, kClusterProxyInterval);
  flags.insert(flags.end(),
               {"--etcd", absl::StrJoin(urls, ","), "--advertise", get_advertised_url()});
}

int MemberServer::read_shard_count() const {
  const std::string text = read_log();
  const std::size_t end = text.rfind(" of the 64 shards");
  if (end == std::string::npos || end < text.rfind(" listens on ")) return 0;
  return std::stoi(text.substr(text.rfind(' ', end - 1)));
}

void MemberServer::block_etcd_traffic() {
  for (TcpProxy& proxy : etcd_proxies_) proxy.block_traffic();
}

void MemberServer::unblock_traffic() {
  inbound_proxy_.value().unblock_traffic();
  for (TcpProxy& proxy : etcd_proxies_) proxy.unblock_traffic();
}

ClusterDeployment::ClusterDeployment(ClusterConfig config)
    : etcd(config.etcd), config_(std::move(config)) {
  for (int n = 0; n < config_.coordinator_count; ++n) add_coordinator();
  start_coordinators();
  if (!coordinators.empty() && !wait_for_balance())
    throw std::runtime_error("the shards were not balanced");
  for (int n = 0; n < config_.agent_count; ++n) add_agent();
  if (!wait_for_links()) throw std::runtime_error("an agent did not reach every coordinator");
}

MemberServer& ClusterDeployment::add_coordinator(const StringList& flags) {
  StringList all = concatenate(config_.coordinator_flags, flags);
  if (config_.etcd.tls) {
    const Certificate& certificate = etcd.get_client_certificate();
    all.insert(all.end(), {"--etcd-ca-file", etcd.get_ca_file(), "--etcd-cert",
                           certificate.cert_file, "--etcd-key", certificate.key_file});
  }
  return coordinators.emplace_back(etcd, config_.use_proxies, std::move(all));
}

void ClusterDeployment::start_coordinators() {
  for (MemberServer& coordinator : coordinators) coordinator.spawn_process();
  for (MemberServer& coordinator : coordinators) coordinator.wait_until_ready();
}

AgentServer& ClusterDeployment::add_agent(StringList flags, std::string urls) {
  if (urls.empty()) {
    StringList all;
    for (std::size_t n = 0; n < coordinators.size(); ++n)
      all.push_back(coordinators[(agents.size() + n) % coordinators.size()].get_advertised_url());
    urls = absl::StrJoin(all, ",");
  }
  agents.emplace_back(urls, concatenate(std::move(flags), config_.agent_flags)).start();
  return agents.back();
}

std::vector<int> ClusterDeployment::read_shard_counts(const MemberServer* excluded) const {
  std::vector<int> all;
  for (const MemberServer& coordinator : coordinators) {
    if (&coordinator != excluded) all.push_back(coordinator.read_shard_count());
  }
  return all;
}

bool ClusterDeployment::wait_for_balance(const MemberServer* excluded) const {
  return wait_until([&] {
    const std::vector<int> shard_counts = read_shard_counts(excluded);
    return covers_all_shards(shard_counts) &&
           std::ranges::max(shard_counts) - std::ranges::min(shard_counts) <= 1;
  });
}

bool ClusterDeployment::wait_for_takeover(const MemberServer& excluded) const {
  return wait_until([&] { return covers_all_shards(read_shard_counts(&excluded)); });
}

}  // namespace allot::test
