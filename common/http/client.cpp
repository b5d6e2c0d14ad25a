#include "common/http/client.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>

#include <atomic>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <format>

#include "common/net/dialer.h"
#include "common/net/limits.h"
#include "common/process/clock.h"

namespace allot::http {
namespace {

namespace beast_http = boost::beast::http;
using ReplyParser = beast_http::response_parser<beast_http::string_body>;

// No server buffers more, so no valid reply is larger.
constexpr std::size_t kMaxReplyBytes = net::kMaxBufferedBytes;

std::string format_request_head(const Client::Request& request, const net::Address& host) {
  std::string head =
      std::format("{} {} HTTP/1.1\r\nHost: {}\r\nContent-Length: {}\r\n", request.method,
                  request.target, host.to_string(), request.body.size());
  for (const auto& [name, value] : request.headers) head += std::format("{}: {}\r\n", name, value);
  return head + "\r\n";
}

// Erases the parsed prefix of `input`.
void feed_parser(ReplyParser& parser, std::string& input, bool closed) {
  boost::beast::error_code error;
  if (closed && !parser.got_some()) throw std::runtime_error("it closed the connection");
  closed ? parser.put_eof(error)
         : void(input.erase(0, parser.put(boost::asio::buffer(input), error)));
  if (!error || error == beast_http::error::need_more) return;
  throw std::runtime_error("its reply is malformed or truncated: " + error.message());
}

void forward_body(ReplyParser& parser, const Client::Request& request) {
  std::string& body = parser.get().body();
  if (body.size() > kMaxReplyBytes) throw std::runtime_error("its reply is too large");
  if (!request.on_body || body.empty() || parser.get().result_int() != 200) return;
  request.on_body(body);
  body.clear();
}

Client::Reply take_reply(ReplyParser& parser) {
  Client::Reply reply{
      static_cast<int>(parser.get().result_int()), {}, std::move(parser.get().body())};
  for (const auto& field : parser.get()) {
    reply.headers[absl::AsciiStrToLower(std::string(field.name_string()))] = field.value();
  }
  return reply;
}

// A read or a write.
struct IoOperation {
  bool done = false;
  std::error_code error;
  std::size_t bytes = 0;
};

// Shared with the I/O callbacks, which may run after their request has timed out.
struct ClientConnection {
  std::shared_ptr<net::Transport> transport;
  IoOperation read_operation;
  IoOperation write_operation;
  std::array<char, 64 * net::kKiB> read_buffer;
};

net::Transport::IoCallback start_operation(const std::shared_ptr<ClientConnection>& connection,
                                           IoOperation& operation) {
  operation = {};
  return [connection, &operation](std::error_code error, std::size_t bytes) {
    operation = {true, error, bytes};
  };
}

struct ConnectTimeoutError : UnreachableError, TimeoutError {
  explicit ConnectTimeoutError(const std::string& message)
      : runtime_error(message), UnreachableError(message), TimeoutError(message) {}
};

}  // namespace

class Client::Impl {
 public:
  Impl(const net::Url& url, std::shared_ptr<net::TlsContext> tls) : address_(url.address) {
    if (url.tls) tls_ = tls ? std::move(tls) : net::TlsContext::make_client({});
  }

  Reply send(const Request& request) {
    if (std::exchange(request_in_flight_, true))
      throw std::logic_error("send() was called with a request in flight");
    const absl::Cleanup done = [this] { request_in_flight_ = false; };
    if (cancelled_) throw UnreachableError("the request was cancelled");
    run_ready_tasks();
    // Between requests, a read completes only if the server has closed the connection.
    if (connection_ && connection_->read_operation.done) disconnect();
    if (!connection_) connect(request);
    try {
      write_request(request);
      return read_reply(request);
    } catch (...) {
      disconnect();
      throw;
    }
  }

  void cancel() {
    cancelled_ = true;
    loop_.post([] {});
  }

 private:
  void run_ready_tasks() {
    while (loop_.run_one(Duration())) {
    }
  }

  // Throws `CancelError` after cancel(), and `ExpiryError` on a timeout.
  template <class CancelError, class ExpiryError>
  void wait_until_done(const bool& done, const Request& request) {
    const Time start = now();
    const Time deadline = std::min(start + request.io_timeout, request.deadline);
    while (!done) {
      if (cancelled_) throw CancelError("the request was cancelled");
      if (loop_.run_one(deadline - now()) || now() < deadline) continue;
      if (deadline == request.deadline) throw ExpiryError("no response before the deadline");
      throw ExpiryError(std::format("no response for {:.3g} s", to_seconds(request.io_timeout)));
    }
  }

  std::size_t wait_for_operation(const IoOperation& operation, const Request& request) {
    wait_until_done<std::runtime_error, TimeoutError>(operation.done, request);
    if (operation.error) throw std::system_error(operation.error);
    return operation.bytes;
  }

  void connect(const Request& request) {
    const auto connection = std::make_shared<ClientConnection>();
    bool done = false;
    std::string dial_error;
    const net::Dialer dialer(loop_, address_, tls_,
                             [&](auto transport, const std::string& error_message) {
                               connection->transport = std::move(transport);
                               dial_error = error_message;
                               done = true;
                             });
    wait_until_done<UnreachableError, ConnectTimeoutError>(done, request);
    if (!connection->transport) throw UnreachableError(dial_error);
    connection_ = connection;
    start_reading();
  }

  // Completes the operations in flight now, while the request's buffers are still valid.
  void disconnect() {
    connection_->transport->close();
    run_ready_tasks();
    connection_.reset();
  }

  void start_reading() {
    connection_->transport->read_some(connection_->read_buffer,
                                      start_operation(connection_, connection_->read_operation));
  }

  void write_request(const Request& request) {
    head_ = format_request_head(request, address_);
    std::string_view head = head_;
    for (std::string_view body = request.body; !head.empty() || !body.empty();) {
      connection_->transport->write_some(
          {head, body.substr(0, net::kMiB)},
          start_operation(connection_, connection_->write_operation));
      const std::size_t sent = wait_for_operation(connection_->write_operation, request);
      const std::size_t head_bytes = std::min(sent, head.size());
      head.remove_prefix(head_bytes);
      body.remove_prefix(sent - head_bytes);
      if (request.on_sent && sent > head_bytes) request.on_sent(request.body.size() - body.size());
    }
  }

  Reply read_reply(const Request& request) {
    ReplyParser parser;
    parser.eager(true);
    parser.body_limit(request.on_body ? std::numeric_limits<std::uint64_t>::max() : kMaxReplyBytes);
    for (std::string input; !parser.is_done(); start_reading()) {
      const std::size_t count = wait_for_operation(connection_->read_operation, request);
      feed_parser(parser, input.append(connection_->read_buffer.data(), count), count == 0);
      forward_body(parser, request);
    }
    if (!parser.keep_alive()) disconnect();
    return take_reply(parser);
  }

  net::Address address_;
  std::shared_ptr<net::TlsContext> tls_;
  std::atomic<bool> cancelled_ = false;
  bool request_in_flight_ = false;
  std::string head_;
  net::Loop loop_;
  std::shared_ptr<ClientConnection> connection_;  // Its read is always in flight or just completed.
};

Client::Client(const net::Url& url, std::shared_ptr<net::TlsContext> tls)
    : impl_(std::in_place, url, std::move(tls)) {}

Client::~Client() = default;

Client::Reply Client::send(const Request& request) { return impl_->send(request); }

void Client::cancel() { impl_->cancel(); }

}  // namespace allot::http
