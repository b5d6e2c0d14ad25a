#include "common/net/websocket.h"

#include <boost/asio/post.hpp>
#include <boost/beast/core/buffers_range.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/role.hpp>
#include <boost/beast/websocket/stream.hpp>
#include <deque>
#include <format>
#include <optional>

#include "common/net/dialer.h"
#include "common/net/limits.h"
#include "common/net/loop_impl.h"
#include "common/process/clock.h"

namespace allot::net {

// Adapts Transport to an Asio stream, so that one instantiation of Beast serves plain and TLS.
struct TransportStream {
  using executor_type = Executor;

  explicit TransportStream(Loop& loop) : executor(get_loop_executor(loop)) {}

  [[nodiscard]] Executor get_executor() const noexcept { return executor; }

  template <class Buffers, class Handler>
  void async_read_some(const Buffers& sequence, Handler handler) {
    std::span<char> target;
    for (const asio::mutable_buffer buffer : boost::beast::buffers_range_ref(sequence)) {
      if (target.empty()) target = {static_cast<char*>(buffer.data()), buffer.size()};
    }
    transport->read_some(target, wrap_handler(std::move(handler), !target.empty()));
  }

  template <class Buffers, class Handler>
  void async_write_some(const Buffers& sequence, Handler handler) {
    Transport::WriteBuffers buffers;
    std::size_t count = 0;
    for (const asio::const_buffer buffer : boost::beast::buffers_range_ref(sequence)) {
      if (buffer.size() == 0 || count == buffers.size()) continue;
      buffers[count++] = {static_cast<const char*>(buffer.data()), buffer.size()};
    }
    transport->write_some(buffers, wrap_handler(std::move(handler), count > 0));
  }

  template <class Handler>
  static Transport::IoCallback wrap_handler(Handler handler, bool expects_bytes) {
    return [handler = std::move(handler), expects_bytes](std::error_code error,
                                                         std::size_t count) mutable {
      const ErrorCode eof_or_success = expects_bytes && count == 0 ? asio::error::eof : ErrorCode();
      handler(error ? ErrorCode(error) : eof_or_success, count);
    };
  }

  Executor executor;
  std::shared_ptr<Transport> transport;
};

// Beast finds these two functions by argument-dependent lookup.
inline void beast_close_socket(TransportStream& stream) {
  if (stream.transport) stream.transport->close();
}

template <class Handler>
void async_teardown(boost::beast::role_type /*role*/, TransportStream& stream, Handler handler) {
  stream.transport->shutdown_send();
  asio::post(stream.executor, [handler = std::move(handler)]() mutable { handler(ErrorCode()); });
}

namespace beast = boost::beast;
namespace websocket = beast::websocket;
using HeaderField = beast::http::field;

class WebSocket::Session : public std::enable_shared_from_this<Session> {
 public:
  Session(Loop& loop, Callbacks callbacks)
      : loop_(loop), callbacks_(std::move(callbacks)), stream_(loop), timer_(loop, [this] {
          end_session(open_ ? "closing timed out" : "the upgrade timed out");
        }) {
    stream_.binary(true);
    stream_.auto_fragment(false);
    stream_.read_message_max(kMaxMessageBytes);
    stream_.write_buffer_bytes(64 * kKiB);
  }

  // Beast can replay only 1.5 KiB of a request, so this builds one with only the required headers.
  void accept(Upgrade upgrade) {
    beast::http::request<beast::http::empty_body> request(beast::http::verb::get, "/", 11);
    request.set(HeaderField::host, "allot");
    request.set(HeaderField::connection, "upgrade");
    request.set(HeaderField::upgrade, "websocket");
    request.set(HeaderField::sec_websocket_version, "13");
    request.set(HeaderField::sec_websocket_key, upgrade.key);
    attach_transport(std::move(upgrade.transport));
    stream_.async_accept(request, make_handler(&Session::on_open));
  }

  void dial(WebSocketTarget target) {
    if (target.url.tls && !target.tls) target.tls = TlsContext::make_client({});
    dialer_.emplace(
        loop_, target.url.address, target.url.tls ? target.tls : nullptr,
        [this, target](std::shared_ptr<Transport> transport, const std::string& reason) {
          transport ? request_upgrade(std::move(transport), target) : end_session(reason);
        });
  }

  void send(std::string message) {
    if (closing_) return;
    if (message.size() > kMaxMessageBytes) {
      end_session("a message to send is too large");
    } else if (queued_bytes_ + message.size() > kMaxSendQueueBytes) {
      end_session("the peer is not reading");
    } else {
      queued_bytes_ += message.size();
      queue_.push_back(std::move(message));
      write();
    }
  }

  [[nodiscard]] std::size_t get_queued_bytes() const { return queued_bytes_; }

  void close() {
    if (std::exchange(closing_, true) || !open_) return;
    timer_.set_deadline(now() + kStepTimeout);
    write();
  }

  void detach() {
    detached_ = true;
    close_transport();
  }

 private:
  // Calls `on_success`, or ends the session on an error.
  struct CompletionHandler {
    std::shared_ptr<Session> self;
    void (Session::*on_success)();

    void operator()(ErrorCode error, std::size_t /*bytes*/ = 0) const {
      if (!self->ended_)
        error ? self->end_session(self->describe_error(error)) : (*self.*on_success)();
    }
  };
  CompletionHandler make_handler(void (Session::*on_success)()) {
    return {shared_from_this(), on_success};
  }

  void attach_transport(std::shared_ptr<Transport> transport) {
    stream_.next_layer().transport = std::move(transport);
    timer_.set_deadline(now() + kStepTimeout);
  }

  void request_upgrade(std::shared_ptr<Transport> transport, const WebSocketTarget& target) {
    attach_transport(std::move(transport));
    stream_.set_option(
        websocket::stream_base::decorator([token = target.token](websocket::request_type& request) {
          if (!token.empty()) request.set(HeaderField::authorization, "Bearer " + token);
        }));
    stream_.async_handshake(response_, target.url.address.to_string(), target.path,
                            make_handler(&Session::on_open));
  }

  void on_open() {
    open_ = true;
    timer_.set_deadline(closing_ ? now() + kStepTimeout : kNever);
    read();
    write();
    if (callbacks_.on_open && !ended_) callbacks_.on_open();
  }

  void read() { stream_.async_read(input_, make_handler(&Session::on_message)); }

  void on_message() {
    if (!stream_.got_binary()) {
      end_session("the peer sent text");
      return;
    }
    if (callbacks_.on_message) {
      callbacks_.on_message({static_cast<const char*>(input_.data().data()), input_.size()});
    }
    input_.clear();
    if (input_.capacity() > kMaxUnsentBytes) input_.shrink_to_fit();
    if (!ended_) read();
  }

  void write() {
    if (!open_ || writing_ || ended_ || (queue_.empty() && !closing_)) return;
    writing_ = true;
    if (queue_.empty()) {
      stream_.async_close(websocket::close_code::normal, make_handler(&Session::on_closed));
    } else {
      stream_.async_write(asio::buffer(queue_.front()), make_handler(&Session::on_written));
    }
  }

  void on_written() {
    writing_ = false;
    queued_bytes_ -= queue_.front().size();
    queue_.pop_front();
    write();
    if (queue_.empty() && callbacks_.on_drained) callbacks_.on_drained();
  }

  void on_closed() { end_session("closed"); }

  [[nodiscard]] std::string describe_error(ErrorCode error) const {
    if (error == websocket::error::upgrade_declined) {
      return std::format("the upgrade was rejected: HTTP {} {}", response_.result_int(),
                         std::string_view(beast::http::obsolete_reason(response_.result())));
    }
    if (closing_ && error == asio::error::operation_aborted) return "closed";
    if (error == websocket::error::closed) return "closed by the peer";
    return error == asio::error::eof ? "the peer disconnected" : error.message();
  }

  void end_session(std::string reason) {
    if (ended_) return;
    close_transport();
    loop_.post([self = shared_from_this(), reason = std::move(reason)] {
      if (!self->detached_ && self->callbacks_.on_close) self->callbacks_.on_close(reason);
    });
  }

  void close_transport() {
    ended_ = closing_ = true;
    timer_.cancel();
    dialer_.reset();
    beast_close_socket(stream_.next_layer());
  }

  Loop& loop_;
  Callbacks callbacks_;
  websocket::stream<TransportStream, /*deflateSupported=*/false> stream_;
  std::optional<Dialer> dialer_;
  Timer timer_;
  websocket::response_type response_;
  beast::flat_buffer input_;
  std::deque<std::string> queue_;
  std::size_t queued_bytes_ = 0;
  bool open_ = false;
  bool writing_ = false;
  bool closing_ = false;
  bool ended_ = false;
  bool detached_ = false;
};

WebSocket::WebSocket(Upgrade upgrade, Callbacks callbacks)
    : session_(std::make_shared<Session>(upgrade.transport->get_loop(), std::move(callbacks))) {
  session_->accept(std::move(upgrade));
}

WebSocket::WebSocket(Loop& loop, WebSocketTarget target, Callbacks callbacks)
    : session_(std::make_shared<Session>(loop, std::move(callbacks))) {
  session_->dial(std::move(target));
}

WebSocket::~WebSocket() { session_->detach(); }

void WebSocket::send(std::string message) { session_->send(std::move(message)); }

std::size_t WebSocket::get_queued_bytes() const { return session_->get_queued_bytes(); }

void WebSocket::close() { session_->close(); }

}  // namespace allot::net
