#include "coordinator/runtime/link_server.h"

#include <spdlog/spdlog.h>

#include <format>

#include "common/process/clock.h"
#include "common/process/log.h"
#include "common/wire/messages.h"

namespace allot::coordinator {
namespace {

constexpr Duration kHelloTimeout = std::chrono::seconds(3);
// For links without a session. The core times out a session sooner.
constexpr Duration kLinkIdleTimeout = 2 * kLeaseTtl;
constexpr Duration kLinkSweepInterval = std::chrono::seconds(1);

}  // namespace

LinkServer::LinkServer(net::Loop& loop, CoordinatorRuntime& runtime)
    : runtime_(runtime), sweep_timer_(loop, [this] { close_expired_links(); }) {
  runtime_.set_frame_sender(
      [this](LinkId id, const CoordinatorFrame& frame) { send_frame(id, frame); });
}

void LinkServer::accept_link(net::Upgrade upgrade, LinkPeer peer) {
  const LinkId id = ++last_id_;
  Link& link = links_[id];
  link.log_label = "a link from " + peer.address;
  link.peer = std::move(peer);
  link.expires_at = now() + kHelloTimeout;
  link.socket = std::make_unique<net::WebSocket>(
      std::move(upgrade),
      net::WebSocket::Callbacks{
          .on_message = [this, id](std::string_view bytes) { handle_message(id, bytes); },
          .on_close = [this, id](const std::string& reason) { handle_close(id, reason); }});
  if (sweep_timer_.get_deadline() == kNever) sweep_timer_.set_deadline(now() + kLinkSweepInterval);
}

void LinkServer::revalidate_tokens(std::function_ref<bool(std::string_view)> is_accepted) {
  for (const auto& [id, link] : links_) {
    if (!is_accepted(link.peer.token)) reject_link(id, "its token was revoked");
  }
}

void LinkServer::handle_message(LinkId id, std::string_view bytes) {
  Link& link = links_.at(id);
  if (link.closing) return;
  try {
    codec_.decode(bytes, frame_);
  } catch (const InvalidFrameError& error) {
    return reject_link(id, std::format("bad frame: {}", error.what()));
  }
  if (frame_.hello) {
    link.log_label =
        std::format("agent {} (version {}, at {})", quote_untrusted(frame_.hello->name),
                    quote_untrusted(frame_.hello->version), link.peer.address);
    if (!admit_agent(link, *frame_.hello)) return;
  }
  link.shutting_down = frame_.shutting_down;
  link.expires_at = now() + kLinkIdleTimeout;
  runtime_.handle_frame(id, frame_);
}

bool LinkServer::admit_agent(Link& link, const Hello& hello) {
  using enum CoordinatorRuntime::Admission;
  const CoordinatorRuntime::Admission admission = runtime_.admit_agent(hello);
  if (admission == kAccepted) return true;
  if (admission == kDeferred) {
    send_error(link, {.error = "this is another store; the agent must first try its other URLs"});
    return false;
  }
  const StoreId store_id = runtime_.get_identity().id;
  const std::string error = format_store_mismatch(hello.store.store_id, store_id);
  if (admission == kRejected) spdlog::error("{} was rejected: {}", link.log_label, error);
  send_error(link, {.error = error, .mismatched_store_id = store_id});
  return false;
}

void LinkServer::send_error(Link& link, const CoordinatorFrame& frame) {
  link.socket->send(std::string(codec_.encode(frame)));
  link.closing = true;
  link.socket->close();
}

void LinkServer::send_frame(LinkId id, const CoordinatorFrame& frame) {
  const auto found = links_.find(id);
  if (found == links_.end() || found->second.closing) return;
  Link& link = found->second;
  if (frame.hello_ack) spdlog::info("{} joined", link.log_label);
  if (frame.error.empty()) return link.socket->send(std::string(codec_.encode(frame)));
  spdlog::warn("{} was dropped: {}", link.log_label, frame.error);
  send_error(link, frame);
}

void LinkServer::reject_link(LinkId id, const std::string& reason) {
  send_frame(id, {.error = reason});
  runtime_.handle_disconnect(id);
}

void LinkServer::handle_close(LinkId id, const std::string& reason) {
  const Link& link = links_.at(id);
  if (link.shutting_down) {
    spdlog::info("{} left", link.log_label);
  } else if (!link.closing) {
    spdlog::warn("{} disconnected: {}", link.log_label, reason);
  }
  runtime_.handle_disconnect(id);
  links_.erase(id);
}

void LinkServer::close_expired_links() {
  const Time time = now();
  for (const auto& [id, link] : links_) {
    if (link.expires_at <= time) reject_link(id, "no frame was received before the link timeout");
  }
  if (!links_.empty()) sweep_timer_.set_deadline(time + kLinkSweepInterval);
}

}  // namespace allot::coordinator
