#pragma once

#include "tests/support/api_client.h"
#include "tests/support/process.h"
#include "tests/support/raw_client.h"
#include "tests/support/temp_dir.h"

namespace allot::test {

// The optional edits that the comments in each config describe.
enum class ConfigVariant : std::uint8_t { kDefault, kFailClosed, kSendToken };
inline constexpr const char* kProxyToken = "YOUR-CLIENT-TOKEN";

// Pairs of a text in a config and its replacement.
using Replacements = std::vector<std::pair<std::string, std::string>>;

// A real proxy or web server on a loopback port. Its log is printed if the test has failed.
class ReverseProxy {
 public:
  // `name` is nginx, caddy, haproxy or envoy. It runs the config in deploy/proxies with these
  // ports. For envoy, `agent_port` is that of --envoy-listen.
  ReverseProxy(const std::string& name, int application_port, int agent_port, ConfigVariant variant,
               const Replacements& replacements = {});
  // An application, which marks its replies with X-Application. /forbidden is a 403, /moved asks
  // nginx for an internal redirect, /completion has X-Tokens: 600, and /client returns
  // X-Forwarded-For.
  ReverseProxy();
  ~ReverseProxy();

  [[nodiscard]] int get_port() const { return port_; }
  [[nodiscard]] RawClient connect() const;

 private:
  StringList build_nginx_command(const std::string& site);
  void start_process(StringList command);

  int port_ = allocate_port();
  TempDir directory_;
  std::optional<Process> process_;
};

}  // namespace allot::test
