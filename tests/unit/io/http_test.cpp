
#include <format>

#include "common/http/protocol.h"
#include "common/http/request.h"
#include "common/net/limits.h"
#include "tests/unit/io/loop_thread.h"

namespace allot::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::StartsWith;

constexpr std::string_view kChunkedHead = "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";

std::string make_ok_response(std::string_view body) {
  return std::format("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{}", body.size(), body);
}

auto is_problem_response(int status) {
  return AllOf(StartsWith(std::format("HTTP/1.1 {} ", status)),
               HasSubstr("Content-Type: application/problem+json\r\n"),
               HasSubstr(std::format(R"("status":{},"detail":")", status)));
}

// Drives the protocol as a connection does, with no socket.
struct HttpTest : testing::Test {
  // Feeds `bytes` in chunks of `chunk_size`, and returns the server's output.
  std::string feed_bytes(std::string_view bytes, std::size_t chunk_size = std::string::npos) {
    const auto protocol = http::make_protocol_factory(handler, 100)({});
    std::string input;
    next = net::NextAction::kContinue;
    for (; !bytes.empty() && next != net::NextAction::kClose; bytes.remove_prefix(chunk_size)) {
      chunk_size = std::min(chunk_size, bytes.size());
      input += bytes.substr(0, chunk_size);
      do {
        const net::ConsumeResult result = protocol->consume({input}, *replies);
        input.erase(0, result.consumed_bytes);
        next = result.action;
      } while (next == net::NextAction::kContinue && !input.empty());
    }
    return take_ready_replies();
  }

  [[nodiscard]] std::string take_ready_replies() const {
    std::string bytes;
    replies->take_ready(bytes);
    return bytes;
  }

  std::shared_ptr<net::ReplyQueue> replies = std::make_shared<net::ReplyQueue>();
  net::NextAction next = net::NextAction::kContinue;
  http::Handler handler = [](const http::Request& r, http::Exchange& exchange) {
    exchange.send({.body = std::format("{} {} {} {}", r.method, r.path, r.query, r.body)});
  };
};

TEST_F(HttpTest, PipeliningWorksForEveryChunkSize) {
  const std::string requests = std::format(
      "ODD /100%/é?q[]=1|2?x HTTP/1.1\r\n\r\n"
      "PUT http://host/a?b HTTP/1.1\r\nContent-Length: 2\r\nEmpty:\r\n\r\nhi\r\n"
      "{0}1\r\na\r\n2;x=y\r\nbc\r\n0\r\nTrailer: t\r\n\r\n{0}0\r\n\r\n",
      kChunkedHead);
  for (std::size_t chunk_size = 1; chunk_size <= requests.size(); ++chunk_size) {
    EXPECT_EQ(feed_bytes(requests, chunk_size),
              make_ok_response("ODD /100%/é q[]=1|2?x ") + make_ok_response("PUT /a b hi") +
                  make_ok_response("POST /  abc") + make_ok_response("POST /  "))
        << chunk_size;
  }
}

TEST_F(HttpTest, KeepAliveFollowsConnectionHeader) {
  for (const char* request :
       {"GET / HTTP/1.0\r\n\r\n", "GET / HTTP/1.1\r\nConnection: close\r\n\r\n"}) {
    EXPECT_THAT(feed_bytes(request), HasSubstr("Connection: close\r\n"));
    EXPECT_EQ(next, net::NextAction::kClose);
  }
  EXPECT_THAT(feed_bytes("GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n"),
              HasSubstr("Connection: keep-alive\r\n"));
  EXPECT_EQ(next, net::NextAction::kContinue);
}

TEST_F(HttpTest, HeadAndNoContentHaveNoBody) {
  EXPECT_THAT(feed_bytes("HEAD / HTTP/1.1\r\n\r\n"), EndsWith("Content-Length: 8\r\n\r\n"));
  handler = [](auto&, http::Exchange& exchange) {
    exchange.send({.status = 204, .headers = std::array{http::Header{"ETag", "1"}}});
  };
  EXPECT_EQ(feed_bytes("DELETE / HTTP/1.1\r\n\r\n"), "HTTP/1.1 204 No Content\r\nETag: 1\r\n\r\n");
}

TEST_F(HttpTest, ContinueIsSentOnlyIfBodyFits) {
  const std::string head = "PUT / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: ";
  EXPECT_EQ(feed_bytes(head + "2\r\n\r\nhi", 1),
            "HTTP/1.1 100 Continue\r\n\r\n" + make_ok_response("PUT /  hi"));
  EXPECT_THAT(feed_bytes(head + "101\r\n\r\n"), is_problem_response(413));
}

TEST_F(HttpTest, HeadSizeLimitIsExact) {
  const auto make_head = [](std::size_t size) {
    const std::string start = "GET / HTTP/1.1\r\nA: " + std::string(40'000, 'a') + "\r\nB: ";
    return start + std::string(size - start.size() - 4, 'b') + "\r\n\r\n";
  };
  for (const std::size_t chunk_size : {1000, 1'000'000}) {
    EXPECT_EQ(feed_bytes(make_head(net::kMaxHeadBytes), chunk_size), make_ok_response("GET /  "));
    EXPECT_THAT(feed_bytes(make_head(net::kMaxHeadBytes + 1), chunk_size),
                is_problem_response(431));
  }
}

TEST_F(HttpTest, ChunkedBodyObeysSizeLimits) {
  const std::string oversized(net::kMaxChunkFramingBytes + 1, 'x');
  for (const std::string& suffix :
       {std::string("65\r\n"), "1;" + oversized, "0\r\nT: " + oversized}) {
    EXPECT_THAT(feed_bytes(std::string(kChunkedHead) + suffix, 1000), is_problem_response(413));
  }
}

TEST_F(HttpTest, MalformedRequestsCloseConnection) {
  for (const char* suffix : {"No colon", "A: b\r\n c", "A:\r\n b", "Content-Length: -1",
                             "Content-Length: 1\r\nContent-Length: 2", "Transfer-Encoding: gzip",
                             "Content-Length: 1\r\nTransfer-Encoding: chunked"}) {
    EXPECT_THAT(feed_bytes(std::format("GET / HTTP/1.1\r\n{}\r\n\r\n", suffix)),
                is_problem_response(400))
        << suffix;
    EXPECT_EQ(next, net::NextAction::kClose);
  }
  EXPECT_THAT(feed_bytes("\x16\x03\x01"), is_problem_response(400));
}

TEST_F(HttpTest, EveryRequestGetsExactlyOneResponse) {
  const auto run_handler = [&](http::Handler test_handler) {
    handler = std::move(test_handler);
    return feed_bytes("GET / HTTP/1.1\r\n\r\n");
  };
  EXPECT_THAT(run_handler([](auto&, auto&) { throw std::runtime_error("x"); }),
              is_problem_response(500));
  EXPECT_THAT(run_handler([](auto&, auto&) {}), is_problem_response(500));
  EXPECT_THAT(run_handler([](auto&, auto& e) { (void)e.defer(); }), is_problem_response(500));
  EXPECT_THAT(run_handler([](auto&, auto& e) { e.upgrade([](auto&&) {}); }),
              is_problem_response(426));
  EXPECT_THAT(run_handler([](auto&, auto& e) { e.send_problem(404, "\xff\""); }),
              HasSubstr("\uFFFD\\\""));
  const auto twice = [](auto&, http::Exchange& exchange) {
    exchange.send({});
    exchange.send_problem(400, "again");
  };
  EXPECT_EQ(run_handler(twice), make_ok_response(""));
}

TEST_F(HttpTest, DeferredRepliesStayOrdered) {
  std::vector<http::DeferredReply> deferred_replies;
  handler = [&](const http::Request& request, http::Exchange& exchange) {
    request.path == "/later" ? deferred_replies.push_back(exchange.defer())
                             : exchange.send({.body = "now"});
  };
  const std::string pair = "GET / HTTP/1.1\r\n\r\nGET /later HTTP/1.1\r\n\r\n";
  EXPECT_EQ(feed_bytes(pair + pair + pair), make_ok_response("now"));
  deferred_replies[1].send({.body = "1"});
  EXPECT_EQ(take_ready_replies(), "");
  deferred_replies[0].send({.body = "0"});
  EXPECT_EQ(feed_bytes(pair + pair), make_ok_response("0") + make_ok_response("now") +
                                         make_ok_response("1") + make_ok_response("now"));
  for (const int i : {4, 3, 2}) deferred_replies[i].send({.body = std::to_string(i)});
  EXPECT_EQ(take_ready_replies(), make_ok_response("2") + make_ok_response("now") +
                                      make_ok_response("3") + make_ok_response("now") +
                                      make_ok_response("4"));
  EXPECT_EQ(replies->size(), 0);
}

TEST(HttpRequestHeaders, FindsHeadersAndCountsThem) {
  const http::Request request{.header_lines =
                                  "a: 1\r\nAb: 2\r\nA:\t3 \r\nauthorization: bearer  t\r\n\r\n"};
  EXPECT_EQ(request.get_header("A").value, "3");
  EXPECT_EQ(request.get_header("A").count, 2);
  EXPECT_EQ(request.get_header("b").count, 0);
  EXPECT_EQ(request.get_bearer_token(), "t");
  for (const char* lines : {"Authorization: Basic t\r\n", "Authorization: Bearert\r\n",
                            "Authorization: Bearer t\r\nAuthorization: Bearer t\r\n"}) {
    EXPECT_EQ(http::Request{.header_lines = lines}.get_bearer_token(), "");
  }
}

TEST(HttpQuery, SplitsAndDecodes) {
  std::string scratch;
  http::Query query("&a=1+2%2b%ff&&%62&q[]=é|=&c=%4&d=%-1&", scratch);
  std::vector<std::tuple<std::string_view, std::string_view, bool>> all;
  while (const auto next = query.read_next())
    all.emplace_back(next->name, next->value, next->malformed);
  using testing::FieldsAre;
  EXPECT_THAT(all, ElementsAre(FieldsAre("a", "1 2+\xff", false), FieldsAre("b", "", false),
                               FieldsAre("q[]", "é|=", false), FieldsAre("c", "%4", true),
                               FieldsAre("d", "%-1", true)));
  EXPECT_EQ(http::decode_path_segment("a+b%2Fc", scratch), "a+b/c");
  EXPECT_EQ(http::decode_path_segment("100%", scratch), std::nullopt);
}

}  // namespace
}  // namespace allot::test
