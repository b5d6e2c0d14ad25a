#include <gmock/gmock.h>

#include <cstdlib>
#include <thread>

#include "agent/frontend/http/http_frontend.h"
#include "agent/frontend/resp/resp_frontend.h"
#include "common/budget/serialization.h"
#include "common/process/clock.h"

namespace {

thread_local std::size_t allocation_count = 0;

}  // namespace

// Not inlined, or the compiler would warn that free() is paired with new.
[[gnu::noinline]] void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  ++allocation_count;
  return std::malloc(size);
}
[[gnu::noinline]] void* operator new(std::size_t size) {
  if (void* memory = operator new(size, std::nothrow)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept {
  std::free(memory);
}

namespace allot::agent::runtime {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::ThrowsMessage;

BudgetDelta make_budget_delta(const std::string& name, std::string_view json) {
  return {.name = name, .budget = std::make_shared<Budget>(parse_budget_json(name, json))};
}

TEST(TicketSigner, VerifiesOnlyItsOwnUnmodifiedTickets) {
  const TicketSigner signer;
  const std::string text(signer.sign_ticket({0xabcdef, Time(5s)}).get_view());
  const auto ticket = signer.verify_ticket(text);
  ASSERT_TRUE(ticket);
  EXPECT_EQ(std::tuple(ticket->id, ticket->expires_at), std::tuple(0xabcdef, Time(5s)));
  EXPECT_FALSE(TicketSigner().verify_ticket(text));
  EXPECT_FALSE(signer.verify_ticket(""));
  EXPECT_FALSE(signer.verify_ticket(text + "00"));
  for (std::size_t n = 0; n < text.size(); ++n) {
    for (const char digit : {'0', 'f', 'E', 'x', '\0'}) {
      std::string changed = text;
      changed[n] = digit;
      EXPECT_EQ(signer.verify_ticket(changed).has_value(), changed == text) << changed;
    }
  }
}

TEST(Backoff, GrowsWithinBoundsAndResets) {
  link::Backoff backoff(7);
  EXPECT_LE(backoff.get_next_delay(), 2 * link::kMinReconnectDelay);
  for (int n = 0; n < 1000; ++n) {
    const Duration delay = backoff.get_next_delay();
    EXPECT_GE(delay, n < 5 ? link::kMinReconnectDelay : link::kMaxReconnectDelay / 2);
    EXPECT_LE(delay, link::kMaxReconnectDelay);
  }
  backoff.reset();
  EXPECT_LE(backoff.get_next_delay(), 2 * link::kMinReconnectDelay);
}

TEST(CatalogSnapshotCodec, RoundTripsAndDetectsCorruption) {
  BudgetDelta api =
      make_budget_delta("api", R"({"limit":5,"per_key":true,"tiers":{"pro":{"limit":9}}})");
  api.id = 3;
  api.generation = 4;
  const OverrideDelta binary_override{"api", std::string("\n\xff\0 k", 5),
                                      LimitSpec{.limit = Tokens(2)}};
  const std::string text = encode_catalog_snapshot({{api, binary_override}, 7});

  const CatalogSnapshot read = decode_catalog_snapshot(text);
  EXPECT_EQ(read.fleet_size, 7);
  const auto& first = std::get<BudgetDelta>(read.catalog.at(0));
  EXPECT_EQ(std::tie(first.id, first.generation, *first.budget), std::tuple(3, 4, *api.budget));
  const auto& second = std::get<OverrideDelta>(read.catalog.at(1));
  EXPECT_EQ(std::tie(second.key, second.limit_spec),
            std::tie(binary_override.key, binary_override.limit_spec));

  for (std::size_t n = 0; n < text.size(); ++n) {
    std::string changed = text;
    changed[n] ^= 1;
    EXPECT_THROW(decode_catalog_snapshot(changed), std::runtime_error) << n;
    EXPECT_THROW(decode_catalog_snapshot(text.substr(0, n)), std::runtime_error) << n;
  }
  EXPECT_THAT([] { decode_catalog_snapshot("allot-agent-data 2\nanything"); },
              ThrowsMessage<std::runtime_error>(HasSubstr("newer")));
}

TEST(DecisionBatch, OwnsCopiesOfStrings) {
  std::string names = "firstsecond";
  const std::string_view view = names;
  DecisionBatch batch;
  batch.add(1, {.error = CheckError::kUnknownBudget, .failed_budget_name = view.substr(5)});
  batch.add(2, {.items = {{view.substr(0, 5)}, {view.substr(5)}}, .primary_item_index = 1});
  names.assign(names.size(), '?');
  std::string seen;
  batch.drain([&](RequestId request_id, const Decision& decision) {
    seen.append(std::to_string(request_id)).append(decision.failed_budget_name);
    for (const ItemDecision& item : decision.items) seen.append(" ").append(item.budget);
  });
  EXPECT_EQ(seen, "1second2 first second");
  EXPECT_TRUE(batch.empty());
}

TEST(LinkClient, RepeatedFailureAfterHelloAckBacksOff) {
  struct RecordingListener final : link::LinkListener {
    void on_link_opened(LinkId /*link*/) override { times.push_back(now()); }
    void on_frame_received(LinkId /*link*/, const CoordinatorFrame& /*frame*/) override {}
    void on_link_closed(LinkId /*link*/) override {
      if (times.size() == 5) loop.stop();
    }
    void on_link_drained(LinkId /*link*/) override {}
    net::Loop loop;
    std::vector<Time> times;
  } link_listener;
  std::optional<net::WebSocket> server;
  const auto send_invalid_frame = [&](net::Upgrade upgrade) {
    server.emplace(std::move(upgrade), net::WebSocket::Callbacks());
    server->send(std::string(Codec().encode(CoordinatorFrame{.hello_ack = HelloAck()})));
    server->send("not a frame");
  };
  const net::Listener listener(
      {&link_listener.loop}, {.host = "127.0.0.1"},
      http::make_protocol_factory(
          [&](const auto&, auto& exchange) { exchange.upgrade(send_invalid_frame); }, 0));
  const link::LinkClientSet clients(link_listener.loop, {{{.address = listener.get_address()}}},
                                    link_listener);
  link_listener.loop.run();
  EXPECT_GE(link_listener.times[4] - link_listener.times[3], 8 * link::kMinReconnectDelay);
}

// An agent with a bootstrap catalog. Its coordinator URL points to a server that rejects links.
class OfflineAgentTest : public testing::Test {
 protected:
  Runtime& start_runtime(Options options, std::vector<CatalogDelta> catalog) {
    options.link.coordinator_urls = {{.address = no_coordinator_.get_address()}};
    options.bootstrap_catalog = CatalogSnapshot{std::move(catalog)};
    return runtime_.emplace(std::move(options));
  }

  // Runs `body` on the first loop once the agent is ready, until something stops the threads.
  void run_when_ready(net::Task body) {
    net::Timer poll(runtime_->get_loop_group().get_first_loop(), [&] {
      runtime_->is_ready(ReaderIndex{0}) ? body() : poll.set_deadline(now() + 1ms);
    });
    poll.set_deadline(now());
    const std::jthread server([this] { server_loop_.run(); });
    runtime_->get_loop_group().run();
    server_loop_.stop();
  }

  // Feeds `requests` to `frontend` in two rounds of 100, and expects the second round not to
  // allocate. Returns the last replies.
  std::string expect_no_allocations(const net::ProtocolFactory& frontend,
                                    std::string_view requests) {
    std::string output;
    std::array<std::size_t, 2> allocation_counts{};
    run_when_ready([&] {
      const auto protocol = frontend({});
      const auto replies = std::make_shared<net::ReplyQueue>();
      for (std::size_t& count : allocation_counts) {
        const std::size_t before = allocation_count;
        for (int n = 0; n < 100; ++n) {
          for (std::string_view unconsumed = requests; !unconsumed.empty();) {
            unconsumed.remove_prefix(
                protocol->consume({unconsumed, now()}, *replies).consumed_bytes);
          }
          replies->take_ready(output);
        }
        count = allocation_count - before;
      }
      runtime_->get_loop_group().stop();
    });
    EXPECT_GT(allocation_counts[0], 0) << "warming up shows that the counter works";
    EXPECT_EQ(allocation_counts[1], 0);
    return output;
  }

 private:
  net::Loop server_loop_;
  net::Listener no_coordinator_{
      {&server_loop_},
      {.host = "127.0.0.1"},
      http::make_protocol_factory(
          [](const auto&, auto& exchange) { exchange.send_problem(404, "none"); }, 0)};
  std::optional<Runtime> runtime_;
};

TEST_F(OfflineAgentTest, LocalHttpDecisionDoesNotAllocate) {
  Runtime& runtime = start_runtime(
      {}, {make_budget_delta("open", R"({"limit":1e12,"per_key":true,"enforcement":"local"})"),
           make_budget_delta("shut", R"({"limit":1,"per":"366d","enforcement":"local"})")});
  const FrontendListeners listeners(runtime, {});
  api::HttpFrontend frontend(runtime, listeners, 0);
  const std::string json =
      R"({"checks":[{"budget":"open","key":"a long key, \u00e9scaped"},{"budget":"shut"}]})";
  const std::string requests =
      "GET /v1/check?budget=open&key=a+key+that+is+not+short&cost=2 HTTP/1.1\r\n\r\n"
      "GET /v1/gate/open/x HTTP/1.1\r\nX-Forwarded-For: 192.0.2.1, 2001:db8:1:2:3::4\r\n\r\n"
      "POST /v1/check HTTP/1.1\r\nContent-Length: " +
      std::to_string(json.size()) + "\r\n\r\n" + json;
  EXPECT_THAT(expect_no_allocations(frontend.make_protocol_factory(), requests),
              testing::MatchesRegex("HTTP/1.1 200.*HTTP/1.1 200.*HTTP/1.1 429.*"));
}

TEST_F(OfflineAgentTest, LocalRespDecisionDoesNotAllocate) {
  Runtime& runtime = start_runtime(
      {}, {make_budget_delta("open", R"({"limit":1e12,"per_key":true,"enforcement":"local"})")});
  const FrontendListeners listeners(runtime, {});
  resp::RespFrontend frontend(runtime, listeners);
  const std::string commands =
      "*3\r\n$5\r\ncheck\r\n$4\r\nopen\r\n$1\r\nk\r\nCHECK open 'a key that is not short' 2\n";
  EXPECT_THAT(expect_no_allocations(frontend.make_protocol_factory(), commands),
              testing::MatchesRegex("(.3\r\n:1\r\n:[0-9]+\r\n:0\r\n){2}"));
}

TEST_F(OfflineAgentTest, ExternalThreadsShareOneBucket) {
  Runtime& runtime =
      start_runtime({.thread_count = 2, .has_external_threads = true},
                    {make_budget_delta("b", R"({"limit":0,"burst":5000,"enforcement":"local"})")});
  std::atomic<int> allowed = 0;
  const auto spend = [&] {
    const CheckItem item{.budget = "b"};
    Decision decision;
    for (int n = 0; n < 2000; ++n) {
      ASSERT_TRUE(runtime.check(runtime.get_external_reader_index(), {.items = {&item, 1}}, 0,
                                now(), decision));
      allowed += decision.allowed ? 1 : 0;
    }
  };
  run_when_ready([&] {
    std::array<std::jthread, 4> threads;
    for (std::jthread& request_id : threads) request_id = std::jthread(spend);
    runtime.get_loop_group().stop();
  });
  EXPECT_EQ(allowed, 5000);
}

TEST_F(OfflineAgentTest, PendingRequestCompletesOnItsLoopUnlessCancelled) {
  Runtime& runtime =
      start_runtime({.thread_count = 2},
                    {make_budget_delta("b", R"({"limit":5,"burst":1,"enforcement":"local"})")});
  std::thread::id submitting_thread;
  std::vector<std::tuple<int, bool, std::thread::id>> decisions;
  PendingRequestTable<int> requests(runtime, 1, [&](int& number, const Decision& decision) {
    decisions.emplace_back(number, decision.allowed, std::this_thread::get_id());
    runtime.get_loop_group().stop();
  });
  const auto submit_checks = [&] {
    submitting_thread = std::this_thread::get_id();
    const CheckItem item{.budget = "b"};
    const Time time = now();
    RequestId last = 0;
    const auto is_pending = [&](int number) {
      return requests.submit_check({.items = {&item, 1}, .max_wait = 30s}, time,
                                   [&](RequestId request_id) {
                                     last = request_id;
                                     return number;
                                   }) == nullptr;
    };
    EXPECT_FALSE(is_pending(1));
    EXPECT_TRUE(is_pending(2));
    const RequestId cancelled_id = last;
    EXPECT_EQ(requests.cancel_request(cancelled_id), 2);
    EXPECT_TRUE(is_pending(3));
    EXPECT_EQ(requests.cancel_request(cancelled_id), std::nullopt)
        << "its slot now belongs to another check";
  };
  run_when_ready([&] { runtime.get_loop_group().get_loops()[1]->post(submit_checks); });
  EXPECT_THAT(decisions, testing::ElementsAre(std::tuple(3, true, submitting_thread)));
}

}  // namespace
}  // namespace allot::agent::runtime
