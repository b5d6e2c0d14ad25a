#include <absl/cleanup/cleanup.h>

#include <csignal>
#include <format>

#include "agent/frontend/envoy/envoy_frontend.h"
#include "agent/frontend/http/http_frontend.h"
#include "agent/frontend/resp/resp_frontend.h"
#include "agent/runtime/settings.h"
#include "common/process/flags.h"
#include "common/process/program.h"

namespace allot::agent {
namespace {

constexpr int kMaxTrustedHops = 64;

struct Settings {
  LimiterOptions limiter;
  runtime::ClientAuth client_auth;
  std::vector<net::Address> http_addresses;
  std::optional<net::Address> resp_address;
  std::optional<net::Address> envoy_address;
  std::optional<net::Address> metrics_address;
  int thread_count = 1;
  int trusted_hops = 0;
};

void add_link_flags(Flags& flags, LimiterOptions& options) {
  flags.add_flag({"--coordinator", "URL[,URL]",
                  std::format("Coordinators, tried in turn (default: {})", options.coordinator)},
                 [&](const std::string& urls) {
                   net::Url::parse_list(urls);  // Validated here, so that an error names the flag.
                   options.coordinator = urls;
                 });
  flags.add_flag({"--name", "NAME", "A label for this agent (default: the host name)"},
                 [&](const std::string& name) {
                   runtime::validate_agent_name(name);
                   options.name = name;
                 });
  flags.add_string_flag({"--token-file", "FILE", "The token to send to the coordinator"},
                        options.token_file);
  flags.add_string_flag({"--ca-file", "FILE", "CA certificates for https, instead of the system's"},
                        options.ca_file);
}

void add_frontend_flags(Flags& flags, Settings& settings) {
  flags.add_repeated_flag(
      {"--listen", "ADDR", "Serve HTTP here; may be repeated (default: 127.0.0.1:7401)"},
      [&](const auto& text) { settings.http_addresses.push_back(net::Address::parse(text)); });
  flags.add_flag({"--resp-listen", "ADDR", "Serve Redis clients here"},
                 [&](const auto& text) { settings.resp_address = net::Address::parse(text); });
  flags.add_flag({"--envoy-listen", "ADDR", "Serve Envoy's rate limit service here, over gRPC"},
                 [&](const auto& text) { settings.envoy_address = net::Address::parse(text); });
  flags.add_flag({"--metrics-listen", "ADDR", "Serve only metrics and health here, with no token"},
                 [&](const auto& text) { settings.metrics_address = net::Address::parse(text); });
  flags.add_integer_flag({"--threads", "N", "Threads that serve checks"}, settings.thread_count, 1,
                         runtime::kMaxThreads);
  flags.add_integer_flag(
      {"--trusted-hops", "N", "Last X-Forwarded-For entries that are your own proxies"},
      settings.trusted_hops, 0, kMaxTrustedHops);
  flags.add_string_flag(
      {"--client-token-file", "FILE", "Tokens that clients must send, one per line"},
      settings.client_auth.token_file);
  flags.add_bool_flag("--no-client-auth", "Listen beyond loopback with no client tokens",
                      settings.client_auth.auth_disabled);
}

void add_outage_flags(Flags& flags, LimiterOptions& options) {
  flags.add_string_flag(
      {"--data", "DIR", "Save budgets and fleet size here, to start during an outage"},
      options.data_directory);
  flags.add_string_flag({"--budgets", "FILE", "Budgets to use when starting during an outage"},
                        options.budgets_file);
  flags.add_integer_flag({"--expected-agents", "N", "The fleet size that goes with --budgets"},
                         options.expected_agents, 1, runtime::kMaxExpectedAgents);
}

void run_frontends(const Settings& settings) {
  runtime::Options options = runtime::to_runtime_options(settings.limiter);
  options.thread_count = settings.thread_count;
  runtime::Runtime runtime(std::move(options));
  runtime::FrontendListeners listeners(runtime, settings.client_auth);
  api::HttpFrontend http(runtime, listeners, settings.trusted_hops);
  resp::RespFrontend resp(runtime, listeners);
  envoy::EnvoyFrontend envoy(runtime, listeners);
  const absl::Cleanup close_before_frontends = [&] { listeners.close(); };

  net::Loop& loop = runtime.get_loop_group().get_first_loop();
  for (const int signal : {SIGTERM, SIGINT}) loop.on_signal(signal, [&] { listeners.stop(); });
  loop.on_signal(SIGHUP, [&] { listeners.reload_credentials(); });

  for (const auto& address : settings.http_addresses)
    listeners.listen(address, "HTTP", http.make_protocol_factory());
  if (settings.resp_address)
    listeners.listen(*settings.resp_address, "RESP", resp.make_protocol_factory());
  if (settings.envoy_address)
    listeners.listen(*settings.envoy_address, "Envoy", envoy.make_protocol_factory());
  if (settings.metrics_address) {
    listeners.listen_without_auth(*settings.metrics_address, "metrics",
                                  http.make_metrics_protocol_factory());
  }
  runtime.get_loop_group().run();
}

int run_agent(int argc, const char* const* argv) {
  Settings settings;
  Flags flags("allot-agent", "Decides checks locally, on leases from an Allot coordinator.");
  add_link_flags(flags, settings.limiter);
  add_frontend_flags(flags, settings);
  add_outage_flags(flags, settings.limiter);
  if (!flags.parse(argc, argv)) return 0;
  if (settings.limiter.budgets_file.empty() != (settings.limiter.expected_agents == 0)) {
    throw std::invalid_argument("--budgets and --expected-agents each need the other");
  }
  if (settings.http_addresses.empty())
    settings.http_addresses.push_back(net::Address::parse("127.0.0.1:7401"));
  run_frontends(settings);
  return 0;
}

}  // namespace
}  // namespace allot::agent

int main(int argc, char** argv) {
  return allot::run_main([&] { return allot::agent::run_agent(argc, argv); });
}
