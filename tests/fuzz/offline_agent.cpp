#include "tests/fuzz/offline_agent.h"

#include "common/http/protocol.h"
#include "common/process/clock.h"
#include "tests/fuzz/fuzz_target.h"
#include "tests/support/temp_dir.h"

namespace allot::fuzz {

using namespace std::chrono_literals;

OfflineAgent::OfflineAgent() {
  test::TempDir directory;
  net::Loop unused;
  const net::Listener unresponsive_coordinator({&unused}, {.host = "127.0.0.1"},
                                               http::make_protocol_factory({}, 0));
  runtime_.emplace(
      agent::runtime::Options{.link = {{{.address = unresponsive_coordinator.get_address()}}},
                              .bootstrap_catalog = agent::runtime::load_bootstrap_catalog(
                                  directory.write_file("budgets", kSampleBudgets), 1)});
  listeners_.emplace(*runtime_, agent::runtime::ClientAuth());
  net::Timer poll(runtime_->get_loop_group().get_first_loop(), [&] {
    runtime_->is_ready({}) ? runtime_->get_loop_group().stop() : poll.set_deadline(now() + 1ms);
  });
  poll.set_deadline(now());
  runtime_->get_loop_group().run();
}

std::string feed_protocol(const net::ProtocolFactory& make_protocol, std::string_view bytes) {
  const auto protocol = make_protocol({.ip = "192.0.2.1"});
  const auto replies = std::make_shared<net::ReplyQueue>();
  const std::size_t chunk_size = 1 + (bytes.size() >> (bytes.size() % 6));
  std::size_t available_bytes = 0;
  for (net::NextAction next = net::NextAction::kNeedMore;
       next != net::NextAction::kClose && !bytes.empty();) {
    if (next == net::NextAction::kNeedMore || available_bytes == 0) {
      if (available_bytes == bytes.size()) break;
      available_bytes = std::min(bytes.size(), available_bytes + chunk_size);
    }
    // A new buffer of the exact size lets ASan detect a dangling view or a read past the end.
    const std::vector<char> buffer(bytes.begin(), bytes.begin() + available_bytes);
    const net::ConsumeResult result =
        protocol->consume({{buffer.data(), available_bytes}, now()}, *replies);
    require_true(result.consumed_bytes <= available_bytes,
                 "a protocol uses only the bytes that it has");
    require_true(result.consumed_bytes > 0 || result.action != net::NextAction::kContinue,
                 "a protocol makes progress");
    bytes.remove_prefix(result.consumed_bytes);
    available_bytes -= result.consumed_bytes;
    next = protocol->flush(*replies) ? result.action : net::NextAction::kClose;
  }
  replies->record_hang_up(net::HangUp::kClosed);
  protocol->on_closed();
  std::string sent;
  replies->take_ready(sent);
  return sent;
}

}  // namespace allot::fuzz
