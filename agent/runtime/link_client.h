#pragma once

#include <map>
#include <random>

#include "agent/core/agent.h"
#include "agent/runtime/link_credentials.h"
#include "common/wire/codec.h"

namespace allot::agent::link {

inline constexpr Duration kMinReconnectDelay = std::chrono::milliseconds(20);
inline constexpr Duration kMaxReconnectDelay = std::chrono::seconds(1);

// Exponential reconnect delays. Jitter keeps a fleet from reconnecting all at once.
class Backoff {
 public:
  explicit Backoff(std::uint64_t seed) : random_(seed) {}

  Duration get_next_delay() {
    const Duration min_delay =
        std::exchange(min_delay_, std::min(min_delay_ * 2, kMaxReconnectDelay / 2));
    return Duration(
        std::uniform_int_distribution(min_delay.count(), 2 * min_delay.count())(random_));
  }
  void reset() { min_delay_ = kMinReconnectDelay; }

 private:
  std::minstd_rand random_;
  Duration min_delay_ = kMinReconnectDelay;
};

// Called on the client's loop.
class LinkListener {
 public:
  virtual ~LinkListener() = default;
  virtual void on_link_opened(LinkId link) = 0;
  virtual void on_frame_received(LinkId link, const CoordinatorFrame& frame) = 0;
  // The connection has closed, or a connection attempt has failed.
  virtual void on_link_closed(LinkId link) = 0;
  // The link is no longer congested.
  virtual void on_link_drained(LinkId link) = 0;
};

// Maintains one link, reconnecting to its URLs in round-robin order. Used on its loop.
class LinkClient {
 public:
  LinkClient(net::Loop& loop, LinkId link, std::vector<net::Url> urls, LinkCredentials& credentials,
             LinkListener& listener);

  // Takes effect at the next connection. `urls` must not be empty.
  void set_urls(std::vector<net::Url> urls);

  // Two steps, so that a frame can be encoded under a lock and written outside it.
  void enqueue_frame(const AgentFrame& frame);
  void send_queued_frames();
  // If true, enqueue nothing until LinkListener::on_link_drained().
  [[nodiscard]] bool is_congested() const;

  // Closes the connection, calls LinkListener::on_link_closed() and schedules a reconnect.
  void disconnect(const std::string& reason);

 private:
  void connect();
  void handle_message(std::string_view message);
  void update_link_health(bool has_hello_ack);

  net::Loop& loop_;
  LinkId link_id_;
  LinkCredentials& credentials_;
  LinkListener& listener_;
  std::vector<net::Url> urls_;
  std::size_t next_url_index_ = 0;
  net::Url current_url_;
  std::map<std::string, std::string> logged_errors_;  // By URL, since the link was last stable.
  Time stable_at_ = kNever;  // kMaxReconnectDelay after a HelloAck; kNever once reached.
  bool flapping_ = false;
  bool store_mismatch_ = false;    // The reason this connection was rejected.
  std::size_t attempt_count_ = 0;  // Connection attempts since the last HelloAck.
  Backoff backoff_;
  net::Timer reconnect_timer_;
  std::optional<net::WebSocket> socket_;
  Codec codec_;
  CoordinatorFrame frame_;
  std::vector<std::string> queued_frames_;
};

// Maintains the links that the agent's core requests. Used on its loop.
class LinkClientSet {
 public:
  // Throws if a file cannot be used.
  LinkClientSet(net::Loop& loop, const Options& options, LinkListener& listener);

  // Opens and closes links to match Agent::get_link_urls(). The catalog link may also use any of
  // `urls`, so it outlives the configured coordinators.
  void sync_links(const std::vector<std::string>& urls);
  void for_each(std::function_ref<void(LinkId, LinkClient&)> visit);

  void reload_credentials() { credentials_.reload(); }

 private:
  void open_link(LinkId link, const std::string& url);

  net::Loop& loop_;
  LinkListener& listener_;
  LinkCredentials credentials_;
  std::vector<net::Url> configured_urls_;
  std::vector<std::string> advertised_urls_{1};
  std::vector<std::unique_ptr<LinkClient>> clients_;
};

}  // namespace allot::agent::link
