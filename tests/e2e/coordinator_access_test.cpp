#include "common/net/websocket.h"
#include "common/process/clock.h"
#include "common/wire/codec.h"
#include "tests/e2e/coordinator_fixture.h"
#include "tests/support/certificate.h"

namespace allot::test {
namespace {

using testing::HasSubstr;
using testing::Not;

// The agent side of a link, which sends only the frames that the test supplies.
class RawLinkClient {
 public:
  explicit RawLinkClient(const Server& server, const std::string& token = "")
      : socket_(loop_,
                {net::Url::parse(server.get_url()), std::string(kLinkPath), token,
                 net::TlsContext::make_client(server.ca_file)},
                {.on_message = [this](std::string_view bytes) { handle_message(bytes); },
                 .on_close = [this](const std::string& reason) { stop_loop(reason); }}) {}

  RawLinkClient& send(std::string_view bytes) {
    socket_.send(std::string(bytes));
    return *this;
  }
  RawLinkClient& send_hello(std::uint32_t protocol = kProtocolVersion) {
    return send(codec_.encode(AgentFrame{.hello = Hello{protocol, 7, 1, "bare\n", "9.9"}}));
  }

  // Calls `on_hello_ack` when the handshake completes. Returns the reason why the link closed.
  std::string run_until_closed(net::Task on_hello_ack = [] {}) {
    on_hello_ack_ = std::move(on_hello_ack);
    net::Timer timeout(loop_, [this] { stop_loop("still open"); });
    timeout.set_deadline(now() + kTestTimeout);
    loop_.run();
    return close_reason_;
  }

 private:
  void handle_message(std::string_view bytes) {
    CoordinatorFrame frame;
    codec_.decode(bytes, frame);
    if (!frame.error.empty()) stop_loop(frame.error);
    if (frame.hello_ack) on_hello_ack_();
  }
  void stop_loop(const std::string& reason) {
    close_reason_ = reason;
    loop_.stop();
  }

  net::Loop loop_;
  Codec codec_;
  net::WebSocket socket_;
  net::Task on_hello_ack_;
  std::string close_reason_;
};

class CoordinatorAccessTest : public CoordinatorTest {
 protected:
  void use_tokens() {
    for (const std::string role : {"admin", "agent", "read"}) {
      add_flags({"--" + role + "-token-file", directory_.write_file(role, role + "-secret\r\n")});
    }
  }
  // Returns the statuses of a PUT, a GET, a scrape, a link request and a health check with `token`.
  std::vector<int> get_statuses(const std::string& token) {
    server_.token = token;
    return {put_resource("a").status, get_resource("a").status, server_.get("/metrics").status,
            server_.get("/v1/link").status, server_.get("/healthz").status};
  }
};

TEST_F(CoordinatorAccessTest, EachRoleHasOnlyItsPermissions) {
  use_tokens();
  server_.start();
  EXPECT_EQ(get_statuses("admin-secret"), (std::vector{201, 200, 200, 426, 200}));
  EXPECT_EQ(get_statuses("read-secret"), (std::vector{403, 200, 200, 403, 200}));
  EXPECT_EQ(get_statuses("agent-secret"), (std::vector{403, 403, 403, 426, 200}));
  EXPECT_EQ(get_statuses("wrong-secret"), (std::vector{401, 401, 401, 401, 200}));
  EXPECT_EQ(get_statuses(""), (std::vector{401, 401, 401, 401, 200}));
  EXPECT_EQ(get_resource("a").get_header("www-authenticate"), "Bearer");
  EXPECT_THAT(server_.read_log(), Not(HasSubstr("-secret")));
}

TEST_F(CoordinatorAccessTest, ReadOnlyDryRunsDoNotBlockAdmin) {
  use_tokens();
  server_.start();
  const auto make_apply_request = [](const std::string& query, const std::string& headers) {
    const std::string file = "budgets: {a: {limit: 1}}";
    return "POST /v1/apply" + query +
           " HTTP/1.1\r\nHost: localhost\r\nContent-Length: " + std::to_string(file.size()) +
           "\r\n" + headers + "\r\n\r\n" + file;
  };
  const std::string dry_run =
      make_apply_request("?dry_run=true", "Authorization: Bearer read-secret");
  const std::string update =
      make_apply_request("", "Authorization: Bearer admin-secret\r\nConnection: close");
  EXPECT_THAT(server_.send_raw_request(dry_run + dry_run + dry_run + dry_run + update),
              HasSubstr("another dry run"));
  server_.token = "read-secret";
  EXPECT_EQ(get_resource("a").status, 200);
  EXPECT_EQ(
      server_.send_request("POST", "/v1/apply?dry_run=true", "budgets: {b: {limit: 1}}").status,
      200);
}

TEST_F(CoordinatorAccessTest, AnyTokenFileEnablesAuthForAllRoles) {
  add_flags({"--read-token-file", directory_.write_file("read", "r")});
  server_.start();
  EXPECT_EQ(get_statuses(""), (std::vector{401, 401, 401, 401, 200}));
}

TEST_F(CoordinatorAccessTest, EmptyTokenPathFailsStartup) {
  add_flags({"--admin-token-file", ""});
  expect_startup_failure("--admin-token-file");
}

TEST_F(CoordinatorAccessTest, SighupReplacesTokensAndClosesTheirLinks) {
  use_tokens();
  server_.start();
  EXPECT_THAT(RawLinkClient(server_, "agent-secret").send_hello().run_until_closed([&] {
    directory_.write_file("agent", "next");
    directory_.write_file("admin", "");
    server_.get_process().send_signal(SIGHUP);
  }),
              HasSubstr("revoked"));
  EXPECT_EQ(get_statuses("next"), (std::vector{403, 403, 403, 426, 200}));
  EXPECT_EQ(get_statuses("admin-secret").front(), 201);
  EXPECT_TRUE(server_.wait_for_log("keeping its old tokens"));
}

TEST_F(CoordinatorAccessTest, CrossSiteRequestIsRejectedWithoutTokens) {
  server_.start();
  const auto request_link = [&](const Headers& headers) {
    return server_.send_request("GET", "/v1/link", "", headers);
  };
  for (const char* host : {"other.example", "localhost.other.example:7400", "a@localhost", ""}) {
    EXPECT_THAT(request_link({{"Host", host}}), is_problem(403, "Host"));
  }
  for (const char* origin : {"http://other.example", "null", "http://127.0.0.1:1"}) {
    EXPECT_THAT(request_link({{"Origin", origin}}), is_problem(403, "Origin"));
  }
  for (const std::string host : {"LOCALHOST", "[::1]:9", "127.0.0.2:80"}) {
    EXPECT_EQ(request_link({{"Host", host}, {"Origin", "http://" + host}}).status, 426) << host;
  }
}

TEST_F(CoordinatorAccessTest, PublicAddressRequiresAdminAndAgentTokens) {
  const CommandResult result =
      run_command({get_program_path("allot-coordinator"), "--data", directory_.get_path("data"),
                   "--admin-token-file", directory_.write_file("admin", "a")},
                  {"ALLOT_LISTEN=0.0.0.0:0"});
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.output, HasSubstr("--agent-token-file"));
}

TEST_F(CoordinatorAccessTest, TlsCoversTheApiAndTheLinkAndReloads) {
  const Certificate files = make_certificate(directory_, "server", "IP:127.0.0.1");
  add_flags({"--tls-cert", files.cert_file});
  expect_startup_failure("--tls-key");
  add_flags({"--tls-key", files.key_file});
  server_.ca_file = files.cert_file;
  server_.start();
  make_certificate(directory_, "server", "IP:127.0.0.1");
  EXPECT_THROW(put_resource("a"), std::runtime_error);
  server_.get_process().send_signal(SIGHUP);
  ASSERT_TRUE(server_.wait_for_log("reloaded"));
  EXPECT_EQ(put_resource("a").status, 201);
  RawLinkClient link(server_);
  EXPECT_THAT(link.send_hello().run_until_closed([&] { link.send("\xff"); }),
              HasSubstr("bad frame"));
}

TEST_F(CoordinatorAccessTest, InvalidLinkIsClosedWithoutAffectingOthers) {
  server_.start();
  RawLinkClient valid_link(server_);
  valid_link.send_hello().run_until_closed([&] {
    EXPECT_THAT(RawLinkClient(server_).send("\xff").run_until_closed(), HasSubstr("bad frame"));
    EXPECT_THAT(RawLinkClient(server_).send_hello(99).run_until_closed(), HasSubstr("protocol 99"));
    EXPECT_EQ(server_.get("/v1/agents").parse_json()["agents"].at(0)["name"], "bare\n");
    valid_link.send("\xff");
  });
  EXPECT_THAT(RawLinkClient(server_).run_until_closed(), HasSubstr("no frame was received"));
  EXPECT_EQ(server_.get("/v1/agents").parse_json()["lost"].at(0)["version"], "9.9");
  EXPECT_THAT(server_.read_log(), HasSubstr(R"(agent "bare\n")"));
}

}  // namespace
}  // namespace allot::test
