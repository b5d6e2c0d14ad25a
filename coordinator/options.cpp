#include "coordinator/options.h"

#include <spdlog/spdlog.h>

#include <cstdlib>
#include <filesystem>
#include <format>

#include "common/process/flags.h"

namespace allot::coordinator {
namespace {

Flags declare_flags(Options& options) {
  Flags flags("allot-coordinator",
              "Stores Allot's budgets, and leases their tokens to the agents.");
  const auto add_file = [&](const char* name, const char* help, std::string& path) {
    flags.add_string_flag({name, "FILE", help}, path);
  };
  flags.add_flag(
      {"--listen", "ADDR", "Where to serve the API and the agents (127.0.0.1:7400)"},
      [&](const std::string& text) { options.listen_address = net::Address::parse(text); });
  flags.add_string_flag(
      {"--data", "DIR", "The directory of the store, without --etcd (./allot-data)"},
      options.data_directory);
  add_file("--budgets", "YAML or JSON budgets to create if they don't exist", options.budgets_file);
  add_file("--restore", "A backup to create the store from; there must be none yet",
           options.backup_file);
  add_file("--admin-token-file", "Tokens with all permissions", options.token_files.admin);
  add_file("--agent-token-file", "Tokens that may only lease", options.token_files.agent);
  add_file("--read-token-file", "Tokens that may only read, including /metrics",
           options.token_files.read);
  add_file("--tls-cert", "A PEM certificate chain, to serve TLS", options.tls_cert);
  add_file("--tls-key", "The PEM key of --tls-cert", options.tls_key);
  flags.add_flag({"--etcd", "URL[,URL]", "Join the cluster whose store is this etcd"},
                 [&](const std::string& text) { options.etcd.urls = net::Url::parse_list(text); });
  flags.add_flag(
      {"--advertise", "URL", "Where agents and the other coordinators reach this one (--listen)"},
      [&](const std::string& text) { options.advertise_url = net::Url::parse(text); });
  add_file("--ca-file", "The CA certificates for the other coordinators' certificates",
           options.ca_file);
  flags.add_string_flag({"--etcd-prefix", "KEY", "What the cluster's keys start with"},
                        options.etcd.prefix);
  add_file("--etcd-ca-file", "The CA certificates for etcd's certificate", options.etcd.ca_file);
  add_file("--etcd-cert", "A PEM certificate to present to etcd", options.etcd.cert_file);
  add_file("--etcd-key", "The PEM key of --etcd-cert", options.etcd.key_file);
  return flags;
}

bool has_tls_files(const EtcdOptions& etcd) {
  return !(etcd.ca_file + etcd.cert_file + etcd.key_file).empty();
}

void validate_standalone_options(const Options& options) {
  const EtcdOptions& etcd = options.etcd;
  const bool clustered =
      options.advertise_url || etcd.prefix != EtcdOptions().prefix || has_tls_files(etcd);
  if (clustered) throw std::invalid_argument("--advertise and the --etcd-* flags need --etcd");
}

// The image and the systemd unit always set ALLOT_DATA. That is an error only if the directory
// holds a store, which --etcd would ignore.
bool is_unused_default(const std::string& data_directory) {
  const char* variable = std::getenv("ALLOT_DATA");
  return variable != nullptr && data_directory == variable &&
         (!std::filesystem::exists(data_directory) || std::filesystem::is_empty(data_directory));
}

void validate_cluster_options(const Options& options) {
  if (!options.data_directory.empty() && !is_unused_default(options.data_directory)) {
    throw std::invalid_argument(
        "--data is not used with --etcd; to move its store there, use allotctl backup and "
        "--restore, and leave ALLOT_DATA empty");
  }
  if (options.etcd.cert_file.empty() != options.etcd.key_file.empty())
    throw std::invalid_argument("--etcd-cert and --etcd-key must be set together");
  if (has_tls_files(options.etcd) && std::ranges::none_of(options.etcd.urls, &net::Url::tls))
    throw std::invalid_argument("--etcd-ca-file and --etcd-cert need an https URL in --etcd");
  const net::Address& advertised_address =
      options.advertise_url ? options.advertise_url->address : options.listen_address;
  if (advertised_address.is_unix() || advertised_address.host == "0.0.0.0" ||
      advertised_address.host == "::") {
    throw std::invalid_argument(
        std::format("--etcd needs an --advertise URL that others can reach, which {} is not",
                    advertised_address.to_string()));
  }
}

void validate_options(const Options& options) {
  options.etcd.urls.empty() ? validate_standalone_options(options)
                            : validate_cluster_options(options);
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    throw std::invalid_argument("--tls-cert and --tls-key must be set together");
  }
  if (options.listen_address.is_loopback()) return;
  if (options.token_files.admin.empty() || options.token_files.agent.empty()) {
    throw std::invalid_argument(
        std::format("--listen {} is beyond loopback, so it needs --admin-token-file and "
                    "--agent-token-file",
                    options.listen_address.to_string()));
  }
  if (options.tls_cert.empty())
    spdlog::warn("with no --tls-cert, tokens cross the network as plain text");
}

}  // namespace

std::optional<Options> parse_options(int argc, const char* const* argv) {
  Options options;
  if (!declare_flags(options).parse(argc, argv)) return std::nullopt;
  validate_options(options);
  if (options.data_directory.empty()) options.data_directory = "./allot-data";
  return options;
}

std::string get_advertised_url(const Options& options, const net::Address& bound_address) {
  if (options.advertise_url) return options.advertise_url->to_string();
  if (bound_address.is_unix()) return bound_address.to_string();
  return net::Url{!options.tls_cert.empty(), {options.listen_address.host, bound_address.port}}
      .to_string();
}

}  // namespace allot::coordinator
