#include "common/net/listener.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <atomic>
#include <filesystem>
#include <format>

#include "common/http/protocol.h"
#include "common/process/clock.h"
#include "tests/support/raw_client.h"
#include "tests/support/temp_dir.h"
#include "tests/unit/io/loop_thread.h"

namespace allot::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

std::string encode_requests(const std::string& target, std::size_t count = 1) {
  std::string bytes;
  while (count-- > 0) bytes += HttpRequest{.target = target}.to_bytes();
  return bytes;
}

struct ListenerTest : testing::Test {
  ListenerTest() { options.timeouts.check_interval = 5ms; }
  ~ListenerTest() override {
    first.stop();
    second.stop();
  }

  net::Address listen(const std::string& address = "127.0.0.1:0") {
    const auto handler = [this](auto& request, auto& exchange) {
      handle_request(request, exchange);
    };
    listener = first.run_on_loop([&] {
      return std::make_unique<net::Listener>(loops, net::Address::parse(address),
                                             http::make_protocol_factory(handler, kMaxBodyBytes),
                                             options);
    });
    return listener->get_address();
  }

  void handle_request(const http::Request& request, http::Exchange& exchange) {
    ++request_count;
    if (request.path == "/later") deferred_replies.push_back(exchange.defer());
    if (request.path == "/keep") shared_bodies.push_back(request.share_body());
    if (request.path == "/big") exchange.send({.body = large_body});
    exchange.send({.body = std::format("{} {} {}", request.peer_ip, request.loop_index,
                                       request.body.size())});
  }

  void send_deferred_replies(std::size_t count) {
    first.wait_until([&] { return deferred_replies.size() >= count; });
    first.run_on_loop([&] {
      for (auto& reply : std::exchange(deferred_replies, {})) reply.send({.body = "late"});
    });
  }

  void wait_for_connections(std::size_t count) {
    first.wait_until([&] { return listener->get_connection_count() == count; });
  }

  void drain(Duration timeout) {
    first.run_on_loop([&] { listener->drain(now() + timeout, [this] { drained = true; }); });
  }

  TempDir directory;
  LoopThread first;
  LoopThread second;
  std::vector<net::Loop*> loops{&first.loop};
  net::ListenerOptions options;
  std::unique_ptr<net::Listener> listener;
  std::vector<http::DeferredReply> deferred_replies;
  std::vector<http::SharedBody> shared_bodies;
  std::atomic<std::size_t> request_count = 0;
  bool drained = false;
  std::string large_body = std::string(net::kMiB, 'x');
};

TEST_F(ListenerTest, DistributesConnectionsRoundRobin) {
  loops.push_back(&second.loop);
  const net::Address address = listen();
  for (const char* expected : {"127.0.0.1 0 0", "127.0.0.1 1 0", "127.0.0.1 0 0"}) {
    EXPECT_EQ(RawClient(address).get("/").body, expected);
  }
  EXPECT_THAT(get_exception_message([&] { listen(address.to_string()); }),
              HasSubstr("already in use"));
}

TEST_F(ListenerTest, ClosesConnectionsOfStoppedLoops) {
  loops.push_back(&second.loop);
  const net::Address address = listen();
  const RawClient on_first(address);
  const RawClient on_second(address);
  wait_for_connections(2);
  first.run_on_loop([] {});
  second.run_on_loop([] {});
  first.stop();
  second.stop();
  listener->close_after_stop();
  EXPECT_EQ(listener->get_connection_count(), 0);
}

TEST_F(ListenerTest, SharedBodyOutlivesLaterRequests) {
  RawClient client(listen());
  const std::string large(300'000, 'a');
  const std::string next = HttpRequest{"POST", "/keep", "small"}.to_bytes();
  client.send_bytes(HttpRequest{"POST", "/keep", large}.to_bytes() + next.substr(0, 20));
  client.read_response();
  client.send_bytes(
      next.substr(20) + next +
      "POST /keep HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n");
  for (int n = 0; n < 3; ++n) client.read_response();
  EXPECT_EQ(client.send_request({"POST", "/", std::string(300'000, 'b')}).body,
            "127.0.0.1 0 300000");
  std::vector<std::string> bodies;
  first.run_on_loop([&] {
    for (const http::SharedBody& body : shared_bodies) bodies.emplace_back(body.text);
  });
  EXPECT_EQ(bodies, (std::vector<std::string>{large, "small", "small", "hi"}));
}

TEST_F(ListenerTest, ReplacesOnlyAStaleSocketFile) {
  EXPECT_THAT(get_exception_message([&] { listen("unix:" + directory.write_file("file", "")); }),
              HasSubstr("in use"));
  EXPECT_TRUE(std::filesystem::exists(directory.get_path("file")));
  const std::string path = directory.get_path("socket");
  ASSERT_EQ(mknod(path.c_str(), S_IFSOCK | 0600, 0), 0);
  const net::Address address = listen("unix:" + path);
  EXPECT_THAT(get_exception_message([&] { listen("unix:" + path); }), HasSubstr("in use"));
  EXPECT_EQ(RawClient(address).get("/").body, " 0 0");
  first.run_on_loop([&] { listener.reset(); });
  EXPECT_FALSE(std::filesystem::exists(path));
}

TEST_F(ListenerTest, HalfClosedClientReceivesReplies) {
  RawClient client(listen());
  client.send_bytes(encode_requests("/later") + encode_requests("/"));
  client.shutdown_write();
  first.wait_until([&] { return !deferred_replies.empty() && deferred_replies[0].has_hung_up(); });
  send_deferred_replies(1);
  EXPECT_EQ(client.read_response().body, "late");
  EXPECT_EQ(client.read_response().status, 200);
  EXPECT_EQ(client.read_to_end(), "");
}

TEST_F(ListenerTest, DeferredReplyLimitAppliesBackpressure) {
  RawClient client(listen());
  client.send_bytes(encode_requests("/later", net::kMaxDeferredReplies + 1));
  first.wait_until([&] { return deferred_replies.size() >= net::kMaxDeferredReplies; });
  EXPECT_EQ(request_count, net::kMaxDeferredReplies);
  send_deferred_replies(net::kMaxDeferredReplies);
  send_deferred_replies(1);
  for (std::size_t i = 0; i <= net::kMaxDeferredReplies; ++i)
    ASSERT_EQ(client.read_response().body, "late");
}

TEST_F(ListenerTest, UnreadRepliesApplyBackpressure) {
  RawClient client(listen("unix:" + directory.get_path("socket")));
  client.send_bytes(encode_requests("/big", 20));
  first.wait_until([&] { return request_count > 0; });
  EXPECT_LT(request_count, 20);
  for (int i = 0; i < 20; ++i) ASSERT_TRUE(client.read_response().body == large_body);
}

TEST_F(ListenerTest, WriteTimeoutClosesConnection) {
  options.timeouts.write = 20ms;
  RawClient client(listen());
  client.send_bytes(encode_requests("/later") + encode_requests("/big", 100));
  send_deferred_replies(1);
  wait_for_connections(0);
}

TEST_F(ListenerTest, RequestTimeoutReturns408) {
  options.timeouts.request = options.timeouts.linger = 20ms;
  RawClient client(listen());
  client.send_bytes("PUT / HTTP/1.1\r\nContent-Length: 2\r\n\r\nx");
  EXPECT_EQ(client.read_response().status, 408);
  wait_for_connections(0);
}

TEST_F(ListenerTest, IdleTimeoutClosesConnection) {
  options.timeouts.idle = 20ms;
  EXPECT_EQ(RawClient(listen()).read_to_end(), "");
}

TEST_F(ListenerTest, ErrorResponseIsDeliveredDespiteUnreadBody) {
  options.timeouts.linger = 1min;
  RawClient client(listen());
  EXPECT_EQ(client.send_request({"PUT", "/", large_body}).body, "127.0.0.1 0 1048576");
  EXPECT_EQ(client.send_request({"PUT", "/", large_body + large_body}).status, 413);
  EXPECT_EQ(client.read_to_end(), "");
}

TEST_F(ListenerTest, RejectsConnectionsAboveLimit) {
  options.max_connections = 1;
  const net::Address address = listen();
  {
    RawClient holder(address);
    EXPECT_EQ(RawClient(address).get("/").status, 503);
    EXPECT_EQ(holder.get("/").status, 200);
  }
  wait_for_connections(0);
  EXPECT_EQ(RawClient(address).get("/").status, 200);
}

TEST_F(ListenerTest, BufferLimitRejectsOnlyLargeRequests) {
  options.max_buffered_bytes = 100 * net::kKiB;
  const net::Address address = listen();
  const HttpRequest large{"PUT", "/", large_body.substr(0, 60'000)};
  RawClient holder(address);
  holder.send_bytes(large.to_bytes().substr(0, 50'000));
  for (int i = 0; i < 20; ++i) ASSERT_EQ(RawClient(address).get("/").status, 200);
  RawClient rejected(address);
  rejected.send_bytes(large.to_bytes().substr(0, net::kSmallConnectionBytes));
  EXPECT_EQ(rejected.read_response().status, 503);
  holder.send_bytes(large.to_bytes().substr(50'000));
  EXPECT_EQ(holder.read_response().status, 200);
  EXPECT_EQ(RawClient(address).send_request(large).status, 200);
}

TEST_F(ListenerTest, RecoversFromDescriptorExhaustion) {
  const net::Address address = listen();
  EXPECT_EQ(RawClient(address).get("/").status, 200);
  wait_for_connections(0);
  rlimit original_limit{};
  getrlimit(RLIMIT_NOFILE, &original_limit);
  RawClient client = first.run_on_loop([&] {
    RawClient connected(address);
    const rlimit none{0, original_limit.rlim_max};
    setrlimit(RLIMIT_NOFILE, &none);
    return connected;
  });
  std::this_thread::sleep_for(2 * net::kAcceptRetryDelay);
  // On a slow machine the sleep may end before any accept. The loop polls between these tasks.
  first.run_on_loop([] {});
  const std::size_t accepted_count =
      first.run_on_loop([&] { return listener->get_connection_count(); });
  setrlimit(RLIMIT_NOFILE, &original_limit);
  EXPECT_EQ(accepted_count, 0);
  EXPECT_EQ(client.get("/").status, 200);
}

TEST_F(ListenerTest, DrainAnswersReceivedRequests) {
  const net::Address address = listen();
  RawClient idle(address);
  RawClient waiting(address);
  RawClient partial(address);
  waiting.send_bytes(encode_requests("/later"));
  partial.send_bytes("GET / HTTP/1.1\r\n");
  drain(1h);
  EXPECT_THAT(get_exception_message([&] { RawClient{address}; }), HasSubstr("refused"));
  EXPECT_EQ(idle.read_to_end(), "");
  partial.send_bytes("\r\n");
  EXPECT_EQ(partial.read_response().get_header("connection"), "close");
  EXPECT_FALSE(first.run_on_loop([&] { return drained; }));
  send_deferred_replies(1);
  EXPECT_EQ(waiting.read_response().body, "late");
  first.wait_until([&] { return drained; });
}

TEST_F(ListenerTest, DrainEndsAtDeadlineAndIgnoresLateReplies) {
  RawClient client(listen());
  client.send_bytes(encode_requests("/later"));
  first.wait_until([&] { return !deferred_replies.empty(); });
  drain(10ms);
  EXPECT_EQ(client.read_to_end(), "");
  EXPECT_TRUE(first.run_on_loop([&] { return drained && deferred_replies[0].has_hung_up(); }));
  send_deferred_replies(1);
}

}  // namespace
}  // namespace allot::test
