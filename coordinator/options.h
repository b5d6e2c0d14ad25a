#pragma once

#include <optional>

#include "common/net/address.h"
#include "coordinator/api/authorizer.h"
#include "coordinator/store/etcd/etcd_store.h"

namespace allot::coordinator {

struct Options {
  net::Address listen_address{"127.0.0.1", 7400};
  std::string data_directory;
  std::string budgets_file;
  std::string backup_file;
  api::TokenFiles token_files;
  std::string tls_cert;
  std::string tls_key;
  std::string ca_file;
  EtcdOptions etcd;  // With no URLs, the coordinator is standalone.
  std::optional<net::Url> advertise_url;
};

// Returns nullopt after --help or --version. Throws std::invalid_argument, naming the flag.
std::optional<Options> parse_options(int argc, const char* const* argv);

// Returns the URL at which agents and peers reach a coordinator that listens on `bound_address`.
std::string get_advertised_url(const Options& options, const net::Address& bound_address);

}  // namespace allot::coordinator
