#pragma once

#include <deque>
#include <expected>
#include <optional>

#include "common/http/client.h"
#include "common/http/request.h"
#include "common/net/worker.h"

namespace allot::coordinator::api {

// Marks a request from a peer, which gets a local partial result and is never forwarded.
inline constexpr const char* kPartialResultHeader = "Allot-Part";

// Sends HTTP requests to the other coordinators. Each peer has its own thread and connection, so
// that a stalled one delays only its own requests. Used on the loop. The caller bounds the number
// of requests in flight.
class PeerClientPool {
 public:
  struct Settings {
    std::string self_url;
    bool https_only = false;
    std::shared_ptr<net::TlsContext> trust;  // Null for the system's CA certificates.
  };
  struct PeerResponse {
    std::string url;
    int status = 0;
    std::string body;  // The error message if `status` is 0.

    // Calls `parse` with the body of a 200 response. Returns an error message that names the peer
    // for any other response, or one that ends with `invalid_body_note` if the JSON is unusable.
    [[nodiscard]] std::expected<void, std::string> parse_body(
        std::function_ref<void(const std::string&)> parse,
        std::string_view invalid_body_note) const;
  };
  using ResponseCallback = std::move_only_function<void(PeerResponse)>;

  PeerClientPool(net::Loop& loop, Settings settings)
      : loop_(loop), settings_(std::move(settings)) {}

  [[nodiscard]] const std::string& get_self_url() const { return settings_.self_url; }
  // Sends a GET, or a POST if there is a `body`, with a timeout that grows with its size. `token`
  // may be empty. `on_response` runs later, on the loop.
  void send_request(const std::string& url, const std::string& target, const std::string& token,
                    std::optional<http::SharedBody> body, ResponseCallback on_response);

 private:
  struct PeerConnection {
    std::string url;
    std::size_t in_flight_count = 0;
    // Only `worker` accesses `client_url` and `client`.
    std::string client_url;
    std::unique_ptr<http::Client> client;
    net::Worker worker;
  };

  PeerConnection& get_connection(const std::string& url);
  PeerResponse execute_request(PeerConnection& connection, const std::string& url,
                               const http::Client::Request& request) const;

  net::Loop& loop_;
  const Settings settings_;
  std::deque<PeerConnection> connections_;
};

}  // namespace allot::coordinator::api
