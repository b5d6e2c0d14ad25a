#include "coordinator/api/peer_client_pool.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <format>

#include "common/process/clock.h"
#include "common/wire/protocol_constants.h"

namespace allot::coordinator::api {

std::expected<void, std::string> PeerClientPool::PeerResponse::parse_body(
    std::function_ref<void(const std::string&)> parse, std::string_view invalid_body_note) const {
  const auto fail = [&](const std::string& error) {
    return std::unexpected(std::format("the coordinator at {} {}", url, error));
  };
  if (status == 0) return fail("did not answer: " + body);
  try {
    if (status != 200) {
      const std::string detail = nlohmann::json::parse(body).at("detail");
      return fail(std::format("answered {}: {}", status, detail));
    }
    parse(body);
    return {};
  } catch (const nlohmann::json::exception&) {
    return fail(std::format("answered {} {}", status, invalid_body_note));
  }
}

void PeerClientPool::send_request(const std::string& url, const std::string& target,
                                  const std::string& token, std::optional<http::SharedBody> body,
                                  ResponseCallback on_response) {
  constexpr Duration kGetTimeout = std::chrono::seconds(1);
  constexpr Duration kPostTimeout = std::chrono::seconds(15);
  constexpr Duration kTimeoutPerByte = std::chrono::microseconds(1);
  const Duration timeout =
      body ? kPostTimeout + kTimeoutPerByte * std::ssize(body->text) : kGetTimeout;
  http::Client::Request request{.method = body ? "POST" : "GET",
                                .target = target,
                                .io_timeout = timeout,
                                .deadline = now() + timeout};
  request.headers[kPartialResultHeader] = "1";
  if (!token.empty()) request.headers["Authorization"] = "Bearer " + token;
  PeerConnection& connection = get_connection(url);
  ++connection.in_flight_count;
  connection.worker.post([this, &connection, url, queued_request = std::move(request),
                          shared_body = std::move(body),
                          callback = std::move(on_response)]() mutable {
    if (shared_body) queued_request.body = shared_body->text;  // Copied here, off the loop.
    loop_.post([&connection, response = execute_request(connection, url, queued_request),
                notify = std::move(callback)]() mutable {
      --connection.in_flight_count;
      notify(std::move(response));
    });
  });
}

// A connection is reused and never destroyed, because joining its worker could block the loop on a
// DNS lookup.
PeerClientPool::PeerConnection& PeerClientPool::get_connection(const std::string& url) {
  const auto existing = std::ranges::find(connections_, url, &PeerConnection::url);
  if (existing != connections_.end()) return *existing;
  PeerConnection& connection =
      connections_.size() < kMaxCoordinators
          ? connections_.emplace_back()
          : *std::ranges::min_element(connections_, {}, &PeerConnection::in_flight_count);
  connection.url = url;
  return connection;
}

PeerClientPool::PeerResponse PeerClientPool::execute_request(
    PeerConnection& connection, const std::string& url,
    const http::Client::Request& request) const {
  try {
    const net::Url parsed = net::Url::parse(url);
    if (settings_.https_only && !parsed.tls)
      return {url, 0, "its URL is not https, so no token is sent there"};
    if (now() >= request.deadline) return {url, 0, "the request timed out in the queue"};
    if (connection.client_url != url) {
      connection.client = std::make_unique<http::Client>(parsed, settings_.trust);
      connection.client_url = url;
    }
    http::Client::Reply reply = connection.client->send(request);
    return {url, reply.status, std::move(reply.body)};
  } catch (const std::exception& error) {
    return {url, 0, error.what()};
  }
}

}  // namespace allot::coordinator::api
