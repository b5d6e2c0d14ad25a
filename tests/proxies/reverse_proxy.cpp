#include "tests/proxies/reverse_proxy.h"

#include <absl/strings/str_replace.h>
#include <gtest/gtest.h>

#include <format>

namespace allot::test {
namespace {

std::string apply_variant(std::string config, ConfigVariant variant) {
  if (variant == ConfigVariant::kFailClosed && config.contains("failure_mode_deny")) {
    absl::StrReplaceAll({{"failure_mode_deny: false", "failure_mode_deny: true"}}, &config);
  } else if (variant == ConfigVariant::kFailClosed) {
    const std::size_t line = config.find('\n', config.find("Remove this line to reject them."));
    config.erase(line, config.find('\n', line + 1) - line);
  } else if (variant == ConfigVariant::kSendToken) {
    config.erase(config.rfind("# ", config.find(kProxyToken)), 2);
  }
  return config;
}

}  // namespace

ReverseProxy::ReverseProxy(const std::string& name, int application_port, int agent_port,
                           ConfigVariant variant, const Replacements& replacements) {
  const auto load_config = [&](const std::string& file) {
    std::string config = absl::StrReplaceAll(read_file(CONFIGS "/" + file),
                                             {{"8080", std::to_string(port_)},
                                              {"3000", std::to_string(application_port)},
                                              {"7401", std::to_string(agent_port)},
                                              {"7403", std::to_string(agent_port)},
                                              {"/etc/haproxy", CONFIGS}});
    for (const auto& [text, replacement] : replacements) {
      EXPECT_EQ(absl::StrReplaceAll({{text, replacement}}, &config), 1) << text;
    }
    return apply_variant(config, variant);
  };
  if (name == "nginx") {
    start_process(build_nginx_command(load_config("nginx.conf")));
  } else if (name == "caddy") {
    start_process(
        {CADDY, "run", "--config", directory_.write_file("Caddyfile", load_config("Caddyfile"))});
  } else if (name == "envoy") {
    start_process({ENVOY, "--disable-hot-restart", "--concurrency", "1", "--log-level", "warn",
                   "-c", directory_.write_file("envoy.yaml", load_config("envoy.yaml"))});
  } else {
    start_process(
        {HAPROXY, "-db", "-f", directory_.write_file("haproxy.cfg", load_config("haproxy.cfg"))});
  }
}

ReverseProxy::ReverseProxy() {
  start_process(build_nginx_command(std::format("server {{ listen 127.0.0.1:{};", port_) + R"(
    large_client_header_buffers 8 1m;
    client_max_body_size 0;
    add_header X-Application yes always;
    location / { return 200 "hello"; }
    location /completion { add_header X-Tokens 600; return 200 "hello"; }
    location /client { return 200 $http_x_forwarded_for; }
    location /forbidden { return 403 "not you"; }
    location /moved { add_header X-Accel-Redirect /; add_header X-Application yes; return 200; }
  })"));
}

ReverseProxy::~ReverseProxy() {
  if (testing::Test::HasFailure())
    std::cerr << "--- proxy:\n" << read_file(directory_.get_path("log"));
}

RawClient ReverseProxy::connect() const {
  return RawClient({.host = "127.0.0.1", .port = static_cast<std::uint16_t>(port_)});
}

// Runs nginx as a single process that writes only inside `directory_`.
StringList ReverseProxy::build_nginx_command(const std::string& site) {
  std::string config = "daemon off; master_process off; pid pid; events {} http { access_log off;";
  for (const char* purpose : {"client_body", "fastcgi", "proxy", "scgi", "uwsgi"}) {
    config += std::format("{0}_temp_path {0};\n", purpose);
  }
  return {NGINX,
          "-e",
          "stderr",
          "-p",
          directory_.get_path(),
          "-c",
          directory_.write_file("conf", config + site + "}")};
}

void ReverseProxy::start_process(StringList command) {
  Process& child = process_.emplace(std::move(command), directory_.get_path("log"),
                                    StringList{"XDG_CONFIG_HOME=" + directory_.get_path(),
                                               "XDG_DATA_HOME=" + directory_.get_path()});
  const auto is_listening_or_exited = [&] {
    if (child.is_running()) connect().shutdown_write();
    return true;
  };
  if (!wait_until(is_listening_or_exited) || !child.is_running()) {
    throw std::runtime_error("the proxy did not start:\n" + read_file(directory_.get_path("log")));
  }
}

}  // namespace allot::test
