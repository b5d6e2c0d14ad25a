#include "tests/proxies/reverse_proxy.h"

#include <gmock/gmock.h>

#include <format>

#include "tests/support/standalone_deployment.h"

namespace allot::test {
namespace {

using testing::AnyOf;
using testing::StartsWith;

bool reached_application(const HttpResponse& response) {
  return !response.get_header("x-application").empty() || response.body == "hello";
}

std::string repeat_text(const std::string& text, int count) {
  std::string result;
  for (int n = 0; n < count; ++n) result += text;
  return result;
}

// Returns requests that could make a proxy's request to the agent malformed, too large or slow.
std::vector<std::string> make_malformed_requests() {
  std::vector<std::string> requests;
  for (const std::string& lines : StringList{"X-Other: a\x01z",
                                             "X-Api-Key: a\x01z",
                                             "X-Api-Key: a\x7fz",
                                             "X-Api-Key: \xff\xfe",
                                             "X-Api-Key: a\rb",
                                             "X-Api-Key: a\r\n b",
                                             "X-Api-Key: a\r\nX-Api-Key: b",
                                             "X-Api-Key: " + std::string(7000, 'k'),
                                             "X-Forwarded-For: \x02",
                                             "Connection: a b;\"",
                                             "Proxy-Connection: a b;\"",
                                             "Connection: X-Forwarded-For, X-Api-Key",
                                             "Connection: upgrade\r\nUpgrade: websocket",
                                             "Connection: upgrade\r\nUpgrade: \xe9",
                                             "Expect: 100-continue",
                                             "TE: trailers\r\nTrailer: \"",
                                             "Bad Name: x",
                                             "Host: a\xe9 b",
                                             "Host: [",
                                             "Allot-Token: x",
                                             "X-Large: " + std::string(70'000, 'x'),
                                             "X-Large: " + std::string(900'000, 'x'),
                                             repeat_text("a:\n", 8500) + "b: c"}) {
    requests.push_back(HttpRequest{.headers = {lines}}.to_bytes());
  }
  for (const std::string& target : StringList{"/100%", "/?q[]=1|2", "/%0d%0aX:%20y", "/../healthz",
                                              "/_allot", "/?" + std::string(7000, 'q')}) {
    requests.push_back(HttpRequest{.target = target}.to_bytes());
  }
  for (const char* method : {"POST", "GET", "OPTIONS", "PURGE"}) {
    requests.push_back(HttpRequest{.method = method, .body = std::string(200'000, 'b')}.to_bytes());
  }
  requests.push_back(
      HttpRequest{.method = "POST", .headers = {"Transfer-Encoding: chunked"}}.to_bytes() +
      "1\r\nx\r\n0\r\n\r\n");
  requests.push_back(
      HttpRequest{.headers = {"Transfer-Encoding: chunked", "Trailer: a\xe9 b"}}.to_bytes() +
      "0\r\n\r\n");
  return requests;
}

class ProxyTest : public testing::TestWithParam<const char*> {
 protected:
  ReverseProxy& add_proxy(ConfigVariant variant = ConfigVariant::kDefault,
                          StringList agent_flags = {}, const Replacements& replacements = {}) {
    const int envoy_port = allocate_port();
    agent_flags.append_range(
        StringList{"--envoy-listen", "127.0.0.1:" + std::to_string(envoy_port)});
    const int http_port = fleet.add_agent(agent_flags).port;
    return proxies.emplace_back(GetParam(), application.get_port(),
                                is_envoy() ? envoy_port : http_port, variant, replacements);
  }
  static bool is_envoy() { return std::string_view(GetParam()) == "envoy"; }
  void put_budget(int limit, const std::string& key_from = "client_ip") const {
    const Json descriptor = Json::array({{{"key", "remote_address"}}});
    fleet.put_budget("api", {{"limit", limit},
                             {"per", "1d"},
                             {"per_key", true},
                             {"key_from", key_from},
                             {"envoy", {{"domain", "edge"}, {"descriptor", descriptor}}}});
  }
  // Uses the proxies round-robin.
  HttpResponse send_request(const HttpRequest& request = {}) {
    return proxies[request_count++ % proxies.size()].connect().send_request(request);
  }
  int count_allowed_requests(int count, const HttpRequest& request = {}) {
    int allowed_count = 0;
    for (int n = 0; n < count; ++n) {
      const int status = send_request(request).status;
      EXPECT_THAT(status, AnyOf(200, 429));
      allowed_count += status == 200 ? 1 : 0;
    }
    return allowed_count;
  }

  StandaloneDeployment fleet{0};
  ReverseProxy application;
  std::deque<ReverseProxy> proxies;
  std::size_t request_count = 0;
};

// The proxies that call the gate.
class GateProxyTest : public ProxyTest {};
class EnvoyProxyTest : public ProxyTest {};
class NginxProxyTest : public ProxyTest {};

TEST_P(ProxyTest, TwoProxiesShareLimitAndDenyWith429) {
  put_budget(12);
  add_proxy();
  add_proxy();
  const HttpResponse allowed = send_request();
  EXPECT_EQ(allowed.body, "hello");
  EXPECT_THAT(allowed.get_header("ratelimit"), StartsWith(R"("api";r=11;)"));
  EXPECT_EQ(allowed.get_header("retry-after"), "");
  EXPECT_EQ(count_allowed_requests(30), 11);
  const HttpResponse denied = send_request({.method = "POST", .body = "data"});
  EXPECT_EQ(denied.status, 429);
  EXPECT_FALSE(reached_application(denied));
  EXPECT_NEAR(std::stoi(denied.get_header("retry-after")), 7200, 120);
  EXPECT_EQ(denied.get_header("ratelimit-policy"), R"("api";q=12;w=86400)");
}

TEST_P(ProxyTest, RequestIsChargedOnce) {
  put_budget(10);
  add_proxy();
  EXPECT_THAT(send_request({.target = "/moved"}).get_header("ratelimit"),
              StartsWith(R"("api";r=9;)"));
  const HttpResponse forbidden = send_request({.target = "/forbidden"});
  EXPECT_EQ(std::pair(forbidden.status, forbidden.body), std::pair(403, std::string("not you")));
  EXPECT_EQ(send_request({.method = "POST", .body = std::string(200'000, 'b')}).status, 200);
  EXPECT_EQ(fleet.agents[0].read_metric("allot_tokens_spent_total"), 3);
}

TEST_P(ProxyTest, ClientCannotSetCostOrKey) {
  put_budget(3);
  add_proxy();
  EXPECT_EQ(count_allowed_requests(1, {.target = "/,other?cost=3&key=a&budget=other"}), 1);
  EXPECT_EQ(count_allowed_requests(
                1, {.target = "/?peek=true", .headers = {"X-Forwarded-For: 192.0.2.1"}}),
            1);
  EXPECT_EQ(count_allowed_requests(
                3, {.headers = {"X-Forwarded-For: 192.0.2.2", "X-Forwarded-For: ::2"}}),
            1);
  EXPECT_EQ(send_request({.headers = {"Connection: X-Forwarded-For"}}).status,
            is_envoy() ? 400 : 429);
  EXPECT_EQ(fleet.count_allowed_checks(1, "budget=api&key=127.0.0.1"), 0);
}

TEST_P(ProxyTest, ForgedAddressDoesNotReachApplication) {
  put_budget(10);
  add_proxy();
  EXPECT_EQ(send_request({.target = "/client"}).body, "127.0.0.1");
  const StringList forged{"X-Forwarded-For: 192.0.2.1", "x-forwarded-for: 192.0.2.2, 192.0.2.3"};
  EXPECT_EQ(send_request({.target = "/client", .headers = forged}).body, "127.0.0.1");
}

TEST_P(GateProxyTest, HeaderCanBeTheKey) {
  put_budget(2, "header:X-Api-Key");
  add_proxy();
  EXPECT_EQ(count_allowed_requests(3, {.headers = {"X-Api-Key: a"}}), 2);
  EXPECT_EQ(count_allowed_requests(3, {.headers = {"x-api-key: b"}}), 2);
  EXPECT_EQ(count_allowed_requests(3), 2);
  EXPECT_EQ(count_allowed_requests(3, {.headers = {"X-Api-Key: " + std::string(600, 'k')}}), 2);
  EXPECT_EQ(count_allowed_requests(3, {.headers = {"X-Api-Key: " + std::string(601, 'k')}}), 2);
}

TEST_P(ProxyTest, CrossSiteRequestIsAcceptedOnlyThroughProxy) {
  put_budget(2);
  add_proxy();
  for (const char* header :
       {"Origin: https://example.com", "Origin: null", "Sec-Fetch-Site: cross-site"}) {
    for (const char* method : {"GET", "POST", "OPTIONS"}) {
      const HttpRequest direct{.method = method, .target = "/v1/gate/api", .headers = {header}};
      EXPECT_EQ(fleet.agents[0].connect().send_request(direct).status, 403)
          << method << " " << header;
    }
  }
  EXPECT_EQ(count_allowed_requests(
                3, {.headers = {"Origin: https://example.com", "Sec-Fetch-Site: cross-site"}}),
            2);
}

TEST_P(ProxyTest, MalformedRequestsCannotBypassExhaustedBudget) {
  put_budget(0);
  const ReverseProxy& proxy = add_proxy();
  for (const std::string& request : make_malformed_requests()) {
    SCOPED_TRACE(request.substr(0, 90));
    RawClient client = proxy.connect();
    HttpResponse response;
    try {
      client.send_bytes(request);
      while (response.status < 200) response = client.read_response();
    } catch (const std::system_error& error) {  // The proxy may reset an oversized request.
      EXPECT_THAT(error.code().value(), AnyOf(EPIPE, ECONNRESET));
      continue;
    }
    EXPECT_GE(response.status, 400);
    EXPECT_FALSE(reached_application(response));
  }
  EXPECT_EQ(send_request().status, 429);
}

TEST_P(GateProxyTest, MissingBudgetDoesNotFailOpen) {
  add_proxy();
  const HttpResponse response = send_request();
  EXPECT_THAT(response.status, AnyOf(404, 500));
  EXPECT_FALSE(reached_application(response));
}

TEST_P(ProxyTest, DefaultConfigFailsOpenWhileAgentIsDown) {
  put_budget(0);
  add_proxy();
  AgentServer& agent = fleet.agents[0];
  EXPECT_EQ(send_request().status, 429);
  agent.get_process().send_signal(SIGSTOP);
  EXPECT_EQ(send_request().body, "hello");
  agent.stop(SIGKILL);
  EXPECT_EQ(send_request({.method = "POST", .body = "data"}).body, "hello");
  const HttpResponse response = send_request();
  EXPECT_EQ(std::pair(response.status, response.body), std::pair(200, std::string("hello")));
  fleet.coordinator.stop();
  agent.start("/healthz");
  EXPECT_EQ(send_request().body, "hello");
  fleet.coordinator.start();
  EXPECT_TRUE(wait_until([&] { return send_request().status == 429; }));
}

TEST_P(ProxyTest, FailClosedConfigRejectsWhileAgentIsDown) {
  put_budget(5);
  add_proxy(ConfigVariant::kFailClosed);
  EXPECT_EQ(send_request().status, 200);
  fleet.agents[0].stop(SIGKILL);
  EXPECT_THAT(send_request().status, AnyOf(500, 502));
}

TEST_P(ProxyTest, ClientCannotOverrideProxyToken) {
  put_budget(2);
  const StringList flags{"--client-token-file", fleet.directory.write_file("tokens", kProxyToken)};
  add_proxy(ConfigVariant::kSendToken, flags);
  EXPECT_EQ(
      count_allowed_requests(3, {.headers = {"Allot-Token: wrong", "Connection: Allot-Token"}}), 2);
}

TEST_P(GateProxyTest, MissingTokenDoesNotFailOpen) {
  put_budget(2);
  add_proxy(ConfigVariant::kDefault,
            {"--client-token-file", fleet.directory.write_file("tokens", kProxyToken)});
  EXPECT_THAT(send_request().status, AnyOf(401, 500));
}

TEST_P(EnvoyProxyTest, MissingTokenFollowsFailureModeAndIsLogged) {
  put_budget(0);
  const StringList flags{"--client-token-file", fleet.directory.write_file("tokens", kProxyToken)};
  EXPECT_EQ(add_proxy(ConfigVariant::kDefault, flags).connect().get("/").status, 200);
  EXPECT_TRUE(fleet.agents[0].wait_for_log("no valid client token"));
  EXPECT_EQ(add_proxy(ConfigVariant::kFailClosed, flags).connect().get("/").status, 500);
}

TEST_P(NginxProxyTest, ErrorPagesApplyWithOrWithoutRecursion) {
  const std::string page_directory = fleet.directory.get_path();
  fleet.directory.write_file("429.html", "slow down");
  fleet.directory.write_file("403.html", "keep out");
  const std::string locations = std::format(R"(
      location ~ [.]html$ {{ root {}; }}
      location /denied {{ recursive_error_pages on; deny all; }}
      location /own_page {{ error_page 404 /403.html; }}
      location /repeated {{ error_page 404 /403.html; error_page 403 = @allot_403; }}
      location /private {{ auth_basic private; auth_basic_user_file /dev/null; }})",
                                            page_directory);
  for (const std::string recursion : {"", "recursive_error_pages on;"}) {
    for (const std::string pages : {"", "error_page 429 /429.html;"}) {
      SCOPED_TRACE(recursion + pages);
      put_budget(1000);
      const std::string forbidden_pages = pages.empty() ? "" : pages + "error_page 403 /403.html;";
      const ReverseProxy& proxy = add_proxy(
          ConfigVariant::kDefault, {},
          {{"uninitialized_", std::format("{}{}{}uninitialized_", recursion, pages, locations)},
           {"location @allot_403 {", "location @allot_403 {" + forbidden_pages}});
      ASSERT_TRUE(wait_until([&] { return proxy.connect().get("/").status == 200; }));
      const HttpResponse forbidden = proxy.connect().get("/denied");
      EXPECT_EQ(std::pair(forbidden.status, forbidden.body == "keep out"),
                std::pair(403, !pages.empty()));
      const HttpResponse challenge = proxy.connect().get("/private");
      EXPECT_EQ(challenge.status, 401);
      EXPECT_EQ(challenge.get_header("www-authenticate"), R"(Basic realm="private")");
      put_budget(0);
      ASSERT_TRUE(wait_until([&] { return proxy.connect().get("/").status != 200; }));
      EXPECT_EQ(proxy.connect().get("/own_page").status, 403);
      EXPECT_EQ(proxy.connect().get("/repeated").status, 429);
      for (const char* method : {"GET", "POST"}) {
        const HttpResponse denial = proxy.connect().send_request({.method = method});
        EXPECT_EQ(std::pair(denial.status, denial.body == "slow down"),
                  std::pair(429, !pages.empty()));
        EXPECT_EQ(denial.get_header("retry-after"), "86400");
        EXPECT_EQ(denial.get_header("ratelimit-policy"), R"("api";q=0;w=86400)");
      }
    }
  }
}

TEST_P(EnvoyProxyTest, AnyHeaderValueCanBeTheKey) {
  put_budget(1);
  add_proxy(ConfigVariant::kDefault, {},
            {{"remote_address: {}",
              "request_headers: {header_name: x-api-key, descriptor_key: remote_address}"}});
  for (const std::string& key :
       StringList{"a", "\xff\xfe", std::string(50'000, 'k'), std::string(50'001, 'k')}) {
    EXPECT_EQ(count_allowed_requests(2, {.headers = {"X-Api-Key: " + key}}), 1) << key.size();
  }
}

// The configuration in docs/envoy.md.
TEST_P(EnvoyProxyTest, CostsReportedWhenTheStreamEndsAreRecordedAsDebt) {
  put_budget(1000);
  add_proxy(ConfigVariant::kDefault, {}, {{R"(domains: ["*"])", R"(domains: ["*"]
                      typed_per_filter_config:
                        envoy.filters.http.ratelimit:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                          rate_limits:
                            - actions: [{remote_address: {}}]
                              hits_addend: {number: 0}
                            - actions: [{remote_address: {}}]
                              hits_addend: {format: "%RESP(x-tokens)%"}
                              apply_on_stream_done: true)"}});
  for (const int expected_tokens : {600, 1200}) {
    EXPECT_EQ(send_request({.target = "/completion"}).status, 200);
    ASSERT_TRUE(fleet.agents[0].wait_for_metric("allot_tokens_spent_total", expected_tokens));
  }
  EXPECT_EQ(count_allowed_requests(3, {.target = "/completion"}), 0);
  EXPECT_EQ(fleet.agents[0].read_metric("allot_tokens_spent_total"), 1200);
}

std::string get_proxy_name(const testing::TestParamInfo<const char*>& test) { return test.param; }

INSTANTIATE_TEST_SUITE_P(Real, ProxyTest, testing::Values("nginx", "caddy", "haproxy", "envoy"),
                         get_proxy_name);
INSTANTIATE_TEST_SUITE_P(Real, GateProxyTest, testing::Values("nginx", "caddy", "haproxy"),
                         get_proxy_name);
INSTANTIATE_TEST_SUITE_P(Real, EnvoyProxyTest, testing::Values("envoy"), get_proxy_name);
INSTANTIATE_TEST_SUITE_P(Real, NginxProxyTest, testing::Values("nginx"), get_proxy_name);

}  // namespace
}  // namespace allot::test
