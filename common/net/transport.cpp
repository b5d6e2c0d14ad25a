#include "common/net/transport.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl/stream.hpp>

#include "common/net/loop_impl.h"

namespace allot::net {
namespace {

using GenericProtocol = asio::generic::stream_protocol;
using Socket = asio::basic_stream_socket<GenericProtocol, Executor>;

auto to_asio_handler(Transport::IoCallback callback) {
  return [callback = std::move(callback)](ErrorCode error, std::size_t bytes) mutable {
    // Every protocol here frames its own messages, so TLS needs no close_notify, either way.
    const bool succeeded =
        !error || error == asio::error::eof || error == asio::ssl::error::stream_truncated;
    callback(succeeded ? std::error_code() : std::error_code(error), bytes);
  };
}

std::array<asio::const_buffer, 2> to_asio_buffers(Transport::WriteBuffers buffers) {
  return {asio::buffer(buffers[0]), asio::buffer(buffers[1])};
}

class PlainTransport : public Transport {
 public:
  PlainTransport(Loop& loop, UniqueFd socket) : socket_(get_loop_executor(loop)), loop_(loop) {
    socket_.assign(GenericProtocol(AF_UNSPEC, 0), socket.get());
    socket.release();
    socket_.non_blocking(true);
    // Fails on a unix socket.
    socket_.set_option(asio::ip::tcp::no_delay(true), ignored_error_);
  }

  [[nodiscard]] Loop& get_loop() const override { return loop_; }
  void handshake(HandshakeCallback callback) override {
    loop_.post([callback = std::move(callback)]() mutable { callback({}); });
  }
  void read_some(std::span<char> buffer, IoCallback callback) override {
    socket_.async_read_some(asio::buffer(buffer.data(), buffer.size()),
                            to_asio_handler(std::move(callback)));
  }
  void write_some(WriteBuffers buffers, IoCallback callback) override {
    socket_.async_write_some(to_asio_buffers(buffers), to_asio_handler(std::move(callback)));
  }
  std::size_t try_write(std::string_view bytes) override {
    return socket_.write_some(asio::buffer(bytes), ignored_error_);
  }

  bool has_unread() override { return has_queued_bytes(SIOCINQ); }
  bool has_unacknowledged() override { return has_queued_bytes(SIOCOUTQ); }
  void shutdown_send() override { socket_.shutdown(Socket::shutdown_send, ignored_error_); }
  void close() override { socket_.close(ignored_error_); }

 protected:
  Socket socket_;

 private:
  bool has_queued_bytes(unsigned long queue) {
    int bytes = 0;
    return ioctl(socket_.native_handle(), queue, &bytes) == 0 && bytes > 0;
  }

  Loop& loop_;
  ErrorCode ignored_error_;
};

class TlsTransport final : public PlainTransport {
 public:
  TlsTransport(Loop& loop, UniqueFd socket_fd, const TlsContext& tls, const std::string& host)
      : PlainTransport(loop, std::move(socket_fd)),
        stream_(socket_, create_session(tls)),
        role_(host.empty() ? Stream::server : Stream::client) {
    if (role_ == Stream::client) set_expected_host(host);
  }

  void handshake(HandshakeCallback callback) override {
    stream_.async_handshake(role_, [this, callback = std::move(callback)](ErrorCode error) mutable {
      callback(error ? describe_error(error) : "");
    });
  }
  void read_some(std::span<char> buffer, IoCallback callback) override {
    stream_.async_read_some(asio::buffer(buffer.data(), buffer.size()),
                            to_asio_handler(std::move(callback)));
  }
  void write_some(WriteBuffers buffers, IoCallback callback) override {
    stream_.async_write_some(to_asio_buffers(buffers), to_asio_handler(std::move(callback)));
  }
  // Asio cannot resume a TLS record that a synchronous write sent partially.
  std::size_t try_write(std::string_view /*bytes*/) override { return 0; }

 private:
  using Stream = asio::ssl::stream<Socket&>;

  static SSL* create_session(const TlsContext& tls) {
    SSL* session = SSL_new(tls.get_native_handle().get());
    if (session == nullptr) throw std::runtime_error("cannot start a TLS session");
    return session;
  }

  void set_expected_host(const std::string& host) {
    SSL* session = stream_.native_handle();
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), host.c_str()) == 1) return;
    if (SSL_set1_host(session, host.c_str()) != 1 ||
        SSL_set_tlsext_host_name(session, host.c_str()) != 1) {
      throw std::runtime_error("TLS cannot verify the name " + host);
    }
  }

  std::string describe_error(ErrorCode error) {
    const long verify_result = SSL_get_verify_result(stream_.native_handle());
    if (verify_result == X509_V_OK) return error.message();
    return std::string("bad certificate: ") + X509_verify_cert_error_string(verify_result);
  }

  Stream stream_;
  Stream::handshake_type role_;
};

}  // namespace

std::shared_ptr<Transport> Transport::create(Loop& loop, UniqueFd socket, const TlsContext* tls,
                                             const std::string& server_host) {
  if (tls == nullptr) return std::make_shared<PlainTransport>(loop, std::move(socket));
  return std::make_shared<TlsTransport>(loop, std::move(socket), *tls, server_host);
}

}  // namespace allot::net
