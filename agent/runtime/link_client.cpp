#include "agent/runtime/link_client.h"

#include <algorithm>

#include "common/process/clock.h"
#include "common/process/log.h"
#include "common/process/random.h"

namespace allot::agent::link {

LinkClient::LinkClient(net::Loop& loop, LinkId link, std::vector<net::Url> urls,
                       LinkCredentials& credentials, LinkListener& listener)
    : loop_(loop),
      link_id_(link),
      credentials_(credentials),
      listener_(listener),
      urls_(std::move(urls)),
      backoff_(get_secure_random()),
      reconnect_timer_(loop, [this] { connect(); }) {
  reconnect_timer_.set_deadline(now());
}

void LinkClient::set_urls(std::vector<net::Url> urls) {
  urls_ = std::move(urls);
  next_url_index_ = (std::ranges::find(urls_, current_url_) - urls_.begin() + 1) % urls_.size();
}

void LinkClient::enqueue_frame(const AgentFrame& frame) {
  if (!frame.hello) {
    queued_frames_.emplace_back(codec_.encode(frame));
    return;
  }
  // Any other URL may still lead to the agent's own store.
  AgentFrame handshake = frame;
  handshake.hello->may_change_store =
      link_id_ == kCatalogLink && (urls_.size() == 1 || attempt_count_ > urls_.size());
  queued_frames_.emplace_back(codec_.encode(handshake));
}

void LinkClient::send_queued_frames() {
  for (std::string& message : queued_frames_) {
    if (socket_) socket_->send(std::move(message));
  }
  queued_frames_.clear();
}

bool LinkClient::is_congested() const {
  return socket_ && socket_->get_queued_bytes() >= kTargetFrameBytes;
}

void LinkClient::disconnect(const std::string& reason) {
  if (!socket_) return;
  if (std::exchange(logged_errors_[current_url_.to_string()], reason) != reason) {
    get_logger().log(store_mismatch_ ? spdlog::level::err : spdlog::level::warn,
                     "no link to {}, reconnecting: {}", current_url_.to_string(), reason);
  } else if (stable_at_ != kNever) {
    flapping_ = true;
  }
  stable_at_ = kNever;
  socket_.reset();
  // The backoff applies only after every URL has been tried.
  reconnect_timer_.set_deadline(
      now() + (next_url_index_ == 0 ? backoff_.get_next_delay() : kMinReconnectDelay));
  listener_.on_link_closed(link_id_);
}

void LinkClient::connect() {
  ++attempt_count_;
  store_mismatch_ = false;
  current_url_ = urls_[next_url_index_];
  next_url_index_ = (next_url_index_ + 1) % urls_.size();
  socket_.emplace(loop_, credentials_.make_target(current_url_),
                  net::WebSocket::Callbacks{
                      .on_open = [this] { listener_.on_link_opened(link_id_); },
                      .on_message = [this](std::string_view bytes) { handle_message(bytes); },
                      .on_drained = [this] { listener_.on_link_drained(link_id_); },
                      .on_close = [this](const std::string& reason) { disconnect(reason); }});
}

void LinkClient::handle_message(std::string_view message) {
  try {
    codec_.decode(message, frame_);
  } catch (const InvalidFrameError& error) {
    disconnect("it sent a bad frame: " + quote_untrusted(error.what()));
    return;
  }
  store_mismatch_ = frame_.mismatched_store_id != 0;
  // The core records a mismatch, and then fails the link.
  if (!frame_.error.empty() && !store_mismatch_) {
    disconnect("it sent the error " + quote_untrusted(frame_.error));
    return;
  }
  update_link_health(frame_.hello_ack.has_value());
  listener_.on_frame_received(link_id_, frame_);
}

// A link that fails soon after each HelloAck is flapping: its backoff keeps growing, and it is not
// logged again until it is stable.
void LinkClient::update_link_health(bool has_hello_ack) {
  const auto log_connected = [this] {
    get_logger().info("linked to {}", current_url_.to_string());
  };
  if (has_hello_ack) {
    attempt_count_ = 0;
    stable_at_ = now() + kMaxReconnectDelay;
    if (!flapping_) log_connected();
  } else if (stable_at_ != kNever && now() >= stable_at_) {
    stable_at_ = kNever;
    backoff_.reset();
    logged_errors_.clear();
    if (std::exchange(flapping_, false)) log_connected();
  }
}

LinkClientSet::LinkClientSet(net::Loop& loop, const Options& options, LinkListener& listener)
    : loop_(loop),
      listener_(listener),
      credentials_(options),
      configured_urls_(options.coordinator_urls) {
  clients_.push_back(
      std::make_unique<LinkClient>(loop, kCatalogLink, configured_urls_, credentials_, listener));
}

void LinkClientSet::open_link(LinkId link, const std::string& url) {
  clients_[link].reset();
  if (url.empty()) return;
  try {
    clients_[link] = std::make_unique<LinkClient>(
        loop_, link, std::vector{credentials_.parse_advertised_url(url)}, credentials_, listener_);
  } catch (const std::invalid_argument& error) {
    get_logger().error("cannot link to the advertised coordinator {}: {}", quote_untrusted(url),
                       error.what());
  }
}

void LinkClientSet::sync_links(const std::vector<std::string>& urls) {
  if (urls == advertised_urls_) return;
  advertised_urls_.resize(urls.size());
  clients_.resize(urls.size());
  std::vector<net::Url> catalog_urls = configured_urls_;
  for (LinkId link = kCatalogLink + 1; link < urls.size(); ++link) {
    if (std::exchange(advertised_urls_[link], urls[link]) != urls[link])
      open_link(link, urls[link]);
    if (!clients_[link]) continue;
    net::Url url = credentials_.parse_advertised_url(urls[link]);
    if (std::ranges::find(catalog_urls, url) == catalog_urls.end())
      catalog_urls.push_back(std::move(url));
  }
  clients_[kCatalogLink]->set_urls(std::move(catalog_urls));
}

void LinkClientSet::for_each(std::function_ref<void(LinkId, LinkClient&)> visit) {
  for (LinkId link = 0; link < clients_.size(); ++link) {
    if (clients_[link]) visit(link, *clients_[link]);
  }
}

}  // namespace allot::agent::link
