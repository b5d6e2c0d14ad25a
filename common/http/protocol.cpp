#include "common/http/protocol.h"

#include <spdlog/spdlog.h>

#include <boost/beast/http/basic_parser.hpp>
#include <format>

#include "common/net/limits.h"
#include "common/process/log.h"

namespace allot::http {
namespace {

namespace beast = boost::beast;
using HttpError = beast::http::error;
using net::NextAction;

// A client that is configured to use a proxy sends http://host/path.
std::string_view strip_authority(std::string_view target) {
  if (!target.starts_with("http://") && !target.starts_with("https://")) return target;
  target.remove_prefix(target.find('/') + 2);
  return target.substr(std::min(target.find_first_of("/?"), target.size()));
}

// Beast's parser for one request. It stores offsets instead of copying fields, because `bytes` may
// move between calls.
class MessageParser final : public beast::http::basic_parser<true> {
 public:
  explicit MessageParser(std::size_t body_limit) : max_body_bytes(body_limit) {
    header_limit(net::kMaxHeadBytes);
    basic_parser::body_limit(body_limit);
  }

  // `received` starts at the request's first byte.
  void feed(std::string_view received) {
    bytes = received;
    // put() returns after the head and after each part of the body.
    do {
      parsed_bytes += put(boost::asio::buffer(bytes.substr(parsed_bytes)), parse_error);
      if (head_size == 0 && is_header_done()) head_size = parsed_bytes;
    } while (!parse_error && !is_done() && parsed_bytes < bytes.size());
    if (parse_error == HttpError::need_more) parse_error = {};
  }

  // Beast's head limit restarts with each put, and none of its limits covers chunk lines.
  void validate_sizes() {
    const std::size_t received_bytes = is_done() ? parsed_bytes : bytes.size();
    if ((head_size > 0 ? head_size : received_bytes) > net::kMaxHeadBytes) {
      parse_error = HttpError::header_limit;
    } else if (head_size > 0 && chunked() &&
               received_bytes - head_size - chunked_body.size() > net::kMaxChunkFramingBytes) {
      parse_error = HttpError::buffer_overflow;
    }
  }

  // Also valid for a partial or failed request.
  [[nodiscard]] Framing get_framing() const {
    return {.keep_alive = !parse_error && is_done() && keep_alive(),
            .http_1_0 = http_1_0,
            .is_head = is_head};
  }

  // The result refers to `bytes`.
  [[nodiscard]] Request get_request() const {
    const std::string_view head = bytes.substr(0, head_size);
    const auto target = strip_authority(head.substr(method_size + 1, target_size));
    const std::string_view path = target.substr(0, target.find('?'));
    return {
        .method = head.substr(0, method_size),
        .path = path,
        .query = target.substr(std::min(path.size() + 1, target.size())),
        .header_lines = head.substr(head.find('\n') + 1),
        .body = chunked() ? chunked_body : bytes.substr(head.size(), parsed_bytes - head.size())};
  }

  std::string_view bytes;
  std::size_t max_body_bytes;
  std::size_t parsed_bytes = 0;
  std::size_t head_size = 0;
  beast::error_code parse_error;
  std::size_t method_size = 0;
  std::size_t target_size = 0;
  bool http_1_0 = false;
  bool is_head = false;
  bool expects_continue = false;
  std::string chunked_body;

 private:
  using Text = beast::string_view;
  using Error = beast::error_code;

  void on_request_impl(beast::http::verb verb, Text method, Text target, int version,
                       Error& /*error*/) override {
    method_size = method.size();
    target_size = target.size();
    http_1_0 = version == 10;
    is_head = verb == beast::http::verb::head;
  }

  void on_field_impl(beast::http::field field, Text name, Text value, Error& error) override {
    using enum beast::http::field;
    if (is_folded(name, value)) error = HttpError::bad_obs_fold;
    if (field == expect) expects_continue = equals_ignore_case(value, "100-continue");
    // Beast treats any other coding as an empty body, and would parse the body as a request.
    if (field == transfer_encoding && !equals_ignore_case(value, "chunked")) {
      error = HttpError::bad_transfer_encoding;
    }
  }

  // Request::get_header scans by line, so a value must be on the same line as its name.
  [[nodiscard]] bool is_folded(Text name, Text value) const {
    const std::string_view remaining(name.end() + 1, bytes.end());
    return value.data() != remaining.data() + remaining.find_first_not_of(" \t");
  }

  std::size_t on_body_impl(Text body, Error& /*error*/) override { return body.size(); }

  std::size_t on_chunk_body_impl(std::uint64_t /*remaining*/, Text body,
                                 Error& /*error*/) override {
    chunked_body.append(body.data(), body.size());
    return body.size();
  }

  void on_response_impl(int, Text, int, Error&) override {}
  void on_header_impl(Error&) override {}
  void on_body_init_impl(const boost::optional<std::uint64_t>&, Error&) override {}
  void on_chunk_header_impl(std::uint64_t, Text, Error&) override {}
  void on_finish_impl(Error&) override {}
};

constexpr std::string_view kKeyHeader = "Sec-WebSocket-Key";

bool is_websocket_request(const Request& request) {
  constexpr std::size_t kKeySize = 24;
  return request.method == "GET" && request.get_header(kKeyHeader).value.size() == kKeySize &&
         equals_ignore_case(request.get_header("Upgrade").value, "websocket") &&
         request.get_header("Sec-WebSocket-Version").value == "13";
}

class HttpProtocol final : public net::Protocol {
 public:
  HttpProtocol(std::shared_ptr<const Handler> handler, std::size_t max_body_bytes,
               BodyLimitCallback get_body_limit, net::PeerInfo peer)
      : handler_(std::move(handler)),
        peer_(std::move(peer)),
        max_body_bytes_(max_body_bytes),
        get_body_limit_(std::move(get_body_limit)),
        parser_(std::in_place, max_body_bytes) {}

  net::ConsumeResult consume(const net::Input& input, net::ReplyQueue& replies) override {
    // Some clients send a line break after the body that Content-Length does not include.
    if (input.bytes.starts_with('\r') || input.bytes.starts_with('\n'))
      return {.consumed_bytes = 1};
    parser_->feed(input.bytes);
    if (parser_->parse_error == HttpError::body_limit && get_body_limit_) try_request_body_limit();
    if (!parser_->parse_error) parser_->validate_sizes();
    if (parser_->parse_error) {
      send_parse_error(replies);
      return {.action = NextAction::kClose};
    }
    if (parser_->is_done()) return handle_request(input, replies);
    if (parser_->is_header_done() && std::exchange(parser_->expects_continue, false) &&
        !parser_->http_1_0) {
      replies.append([](std::string& out) { out += "HTTP/1.1 100 Continue\r\n\r\n"; });
    }
    return {.action = NextAction::kNeedMore};
  }

  void reject(net::RejectReason reason, net::ReplyQueue& replies) override {
    using enum net::RejectReason;
    if (reason == kRequestTimeout) send_error(408, "the request took too long to arrive", replies);
    if (reason == kOutOfMemory) send_error(503, "too many large requests at once", replies);
    if (reason == kTooManyConnections) send_error(503, "too many connections", replies);
  }

  void transfer_transport(const std::shared_ptr<net::Transport>& transport) override {
    on_upgrade_({transport, upgrade_key_});
  }

 private:
  // Beast checks the length before it marks the head as done, although the head is complete.
  void try_request_body_limit() {
    constexpr std::string_view kEndOfHead = "\r\n\r\n";
    const std::string_view bytes = parser_->bytes;
    parser_->parsed_bytes = parser_->head_size = bytes.find(kEndOfHead) + kEndOfHead.size();
    const std::size_t limit = get_body_limit_(parser_->get_request());
    if (limit > parser_->max_body_bytes) parser_.emplace(limit).feed(bytes);
  }

  net::ConsumeResult handle_request(const net::Input& input, net::ReplyQueue& replies) {
    const Request request = build_request(input);
    const std::size_t size = parser_->parsed_bytes;
    const bool nothing_follows = size == input.bytes.size();
    Framing framing = parser_->get_framing();
    if (input.is_final && nothing_follows) framing.keep_alive = false;
    Exchange exchange(replies, framing,
                      parser_->upgrade() && nothing_follows && is_websocket_request(request));
    call_handler(request, exchange);
    if (exchange.get_upgrade_callback()) {
      on_upgrade_ = std::move(exchange.get_upgrade_callback());
      upgrade_key_ = request.get_header(kKeyHeader).value;
      return {size, NextAction::kTransferTransport};
    }
    parser_.emplace(max_body_bytes_);
    return {size, framing.keep_alive ? NextAction::kContinue : NextAction::kClose};
  }

  [[nodiscard]] Request build_request(const net::Input& input) const {
    Request request = parser_->get_request();
    request.peer_ip = peer_.ip;
    request.loop_index = peer_.loop_index;
    request.now = input.now;
    if (!parser_->chunked()) request.buffer = input.buffer;
    return request;
  }

  void call_handler(const Request& request, Exchange& exchange) const {
    try {
      (*handler_)(request, exchange);
    } catch (const std::exception& error) {
      spdlog::error("{} {} failed: {}", quote_untrusted(request.method),
                    quote_untrusted(request.path), quote_untrusted(error.what()));
    }
    if (!exchange.is_answered()) exchange.send_problem(500, "internal error; see the server's log");
  }

  void send_parse_error(net::ReplyQueue& replies) const {
    const auto send_size_error = [&](int status, std::string_view subject, std::size_t limit) {
      send_error(status, std::format("{} may be at most {} bytes", subject, limit), replies);
    };
    const beast::error_code& error = parser_->parse_error;
    if (error == HttpError::header_limit) {
      send_size_error(431, "the head", net::kMaxHeadBytes);
    } else if (error == HttpError::body_limit) {
      send_size_error(413, "the body", parser_->max_body_bytes);
    } else if (error == HttpError::buffer_overflow) {
      send_size_error(413, "chunk lines and trailers", net::kMaxChunkFramingBytes);
    } else {
      send_error(400, "malformed HTTP: " + error.message(), replies);
    }
  }

  void send_error(int status, std::string_view detail, net::ReplyQueue& replies) const {
    Exchange(replies, parser_->get_framing()).send_problem(status, detail);
  }

  std::shared_ptr<const Handler> handler_;
  net::PeerInfo peer_;
  std::size_t max_body_bytes_;
  BodyLimitCallback get_body_limit_;
  // Never empty. Beast's parser cannot be reused or assigned, so each request emplaces a new one.
  std::optional<MessageParser> parser_;
  UpgradeCallback on_upgrade_;
  std::string upgrade_key_;
};

}  // namespace

net::ProtocolFactory make_protocol_factory(Handler handler, std::size_t max_body_bytes,
                                           BodyLimitCallback get_body_limit) {
  return [shared = std::make_shared<const Handler>(std::move(handler)), max_body_bytes,
          limit = std::move(get_body_limit)](net::PeerInfo peer) {
    return std::make_unique<HttpProtocol>(shared, max_body_bytes, limit, std::move(peer));
  };
}

}  // namespace allot::http
