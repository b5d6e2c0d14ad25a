#include "common/net/websocket.h"

#include "common/http/protocol.h"
#include "common/net/listener.h"
#include "tests/support/certificate.h"
#include "tests/support/raw_client.h"
#include "tests/unit/io/loop_thread.h"

namespace allot::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// One endpoint of a WebSocket, and the events that it has received.
struct WebSocketEndpoint {
  net::WebSocket::Callbacks make_callbacks() {
    return {.on_open = [this] { open = true; },
            .on_message = [this](std::string_view message) { messages.emplace_back(message); },
            .on_drained = [this] { drained = true; },
            .on_close =
                [this](const std::string& reason) {
                  close_reason = reason;
                  socket.reset();
                }};
  }

  std::unique_ptr<net::WebSocket> socket;
  std::vector<std::string> messages;
  std::string close_reason;
  bool open = false;
  bool drained = false;
};

struct WebSocketTest : testing::Test {
  ~WebSocketTest() override { thread.stop(); }

  void listen(const std::shared_ptr<net::TlsContext>& tls = nullptr) {
    const auto handler = [this](auto& request, auto& exchange) {
      handle_request(request, exchange);
    };
    thread.run_on_loop([&] {
      listener = std::make_unique<net::Listener>(
          std::vector{&thread.loop}, net::Address{"127.0.0.1"},
          http::make_protocol_factory(handler, kMaxBodyBytes), net::ListenerOptions{.tls = tls});
    });
    target.url = {tls != nullptr, listener->get_address()};
  }

  void handle_request(const http::Request& request, http::Exchange& exchange) {
    if (request.path == "/silent") unanswered = exchange.defer();
    if (request.get_bearer_token() != "token") exchange.send_problem(401, "wrong token");
    exchange.upgrade([this](net::Upgrade upgrade) {
      server.socket = std::make_unique<net::WebSocket>(std::move(upgrade), server.make_callbacks());
    });
  }

  void dial() {
    client = {};
    client.socket = std::make_unique<net::WebSocket>(thread.loop, target, client.make_callbacks());
  }

  // Returns "open", or the close reason.
  std::string connect() {
    thread.run_on_loop([&] { dial(); });
    thread.wait_until([&] { return client.open || !client.close_reason.empty(); });
    return thread.run_on_loop([&] { return client.open ? "open" : client.close_reason; });
  }

  std::string wait_for_close(const WebSocketEndpoint& endpoint) {
    thread.wait_until([&] { return !endpoint.close_reason.empty(); });
    return endpoint.close_reason;
  }

  void exchange_large_messages() {
    const std::string largest(net::kMaxMessageBytes, 'x');
    thread.wait_until([&] { return server.open; });
    thread.run_on_loop([&] {
      client.socket->send(largest);
      server.socket->send(largest);
    });
    thread.wait_until([&] { return !client.messages.empty() && !server.messages.empty(); });
    EXPECT_TRUE(client.messages[0] == largest && server.messages[0] == largest);
    thread.wait_until([&] { return client.drained && client.socket->get_queued_bytes() == 0; });
  }

  TempDir directory;
  LoopThread thread;
  std::unique_ptr<net::Listener> listener;
  http::DeferredReply unanswered;
  net::WebSocketTarget target{.path = "/link", .token = "token"};
  WebSocketEndpoint client;
  WebSocketEndpoint server;
};

TEST_F(WebSocketTest, TransfersMaxSizeMessagesBothWays) {
  listen();
  ASSERT_EQ(connect(), "open");
  exchange_large_messages();
}

TEST_F(WebSocketTest, CloseFlushesQueuedMessages) {
  listen();
  thread.run_on_loop([&] {
    dial();
    for (const char* message : {"one", "", "two"}) client.socket->send(message);
    client.socket->close();
    client.socket->send("too late");
  });
  EXPECT_EQ(wait_for_close(server), "closed by the peer");
  EXPECT_THAT(wait_for_close(client), HasSubstr("closed"));
  EXPECT_THAT(server.messages, ElementsAre("one", "", "two"));
}

TEST_F(WebSocketTest, SendQueueIsBounded) {
  listen();
  ASSERT_EQ(connect(), "open");
  thread.run_on_loop([&] {
    while (client.socket->get_queued_bytes() < net::kMaxSendQueueBytes) {
      client.socket->send(std::string(net::kMiB, 'x'));
    }
    client.socket->send("x");
  });
  EXPECT_EQ(wait_for_close(client), "the peer is not reading");
}

TEST_F(WebSocketTest, RejectsOversizedFrameByHeader) {
  listen();
  RawClient raw(listener->get_address());
  const HttpResponse response = raw.send_request(
      {.headers = {"Authorization: Bearer token", "Connection: Upgrade", "Upgrade: websocket",
                   "Sec-WebSocket-Version: 13", "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ=="}});
  EXPECT_EQ(response.get_header("sec-websocket-accept"), "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
  raw.send_bytes({"\x82\xff\0\0\0\0\0\x40\0\x01mask", 14});
  EXPECT_THAT(wait_for_close(server), HasSubstr("exceeded"));
}

TEST_F(WebSocketTest, ConnectFailureNamesItsCause) {
  listen();
  target.token = "wrong";
  EXPECT_THAT(connect(), HasSubstr("HTTP 401"));
  target.path = "/silent";
  EXPECT_EQ(connect(), "the upgrade timed out");
  target.url.tls = true;
  EXPECT_THAT(connect(), HasSubstr("TLS failed"));
  thread.run_on_loop([&] { listener.reset(); });
  EXPECT_EQ(connect(), "cannot connect: Connection refused");
}

TEST_F(WebSocketTest, DestructionCancelsConnect) {
  listen();
  thread.run_on_loop(
      [&] { net::WebSocket(thread.loop, target, {.on_close = [](auto&) { FAIL(); }}); });
  EXPECT_EQ(connect(), "open");
}

TEST_F(WebSocketTest, TlsVerifiesTheChainAndTheHost) {
  const Certificate certificate = make_certificate(directory, "server", "DNS:localhost");
  listen(net::TlsContext::make_server(certificate.cert_file, certificate.key_file));
  EXPECT_THAT(connect(), HasSubstr("self-signed"));
  target.tls = net::TlsContext::make_client(certificate.cert_file);
  EXPECT_THAT(connect(), HasSubstr("IP address mismatch"));
  target.url.address.host = "localhost";
  ASSERT_EQ(connect(), "open");
  exchange_large_messages();
}

TEST_F(WebSocketTest, FailedTlsReloadKeepsOldCertificate) {
  const Certificate certificate = make_certificate(directory, "server", "DNS:other");
  const auto tls = net::TlsContext::make_server(certificate.cert_file, certificate.key_file);
  listen(tls);
  target.tls = net::TlsContext::make_client(certificate.cert_file);
  target.url.address.host = "localhost";
  EXPECT_THAT(connect(), HasSubstr("hostname mismatch"));
  make_certificate(directory, "server", "IP:127.0.0.1");
  tls->reload();
  target.tls->reload();
  directory.write_file("server.key", "junk");
  EXPECT_THAT(get_exception_message([&] { tls->reload(); }), HasSubstr(certificate.key_file));
  target.url.address.host = "127.0.0.1";
  EXPECT_EQ(connect(), "open");
}

}  // namespace
}  // namespace allot::test
