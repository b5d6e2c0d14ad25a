#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <system_error>

#include "common/net/loop.h"
#include "common/net/tls.h"
#include "common/net/unique_fd.h"

namespace allot::net {

// A connected byte stream, plain or TLS, used on its loop. One read and one write may be in flight.
// Callbacks never run inside the call, and must keep the transport and the buffers alive.
class Transport {
 public:
  using IoCallback = std::move_only_function<void(std::error_code, std::size_t bytes)>;
  using HandshakeCallback = std::move_only_function<void(const std::string& error_message)>;
  // Two buffers, so that a header and a payload share one write.
  using WriteBuffers = std::array<std::string_view, 2>;

  // `tls` may be null. A client passes the `server_host` to verify; a server leaves it empty.
  // Throws std::runtime_error if the system is out of resources.
  static std::shared_ptr<Transport> create(Loop& loop, UniqueFd socket, const TlsContext* tls,
                                           const std::string& server_host = {});
  virtual ~Transport() = default;

  [[nodiscard]] virtual Loop& get_loop() const = 0;
  // Must precede any read or write. An empty `error_message` means success.
  virtual void handshake(HandshakeCallback callback) = 0;
  // 0 bytes with no error mean end of stream.
  virtual void read_some(std::span<char> buffer, IoCallback callback) = 0;
  virtual void write_some(WriteBuffers buffers, IoCallback callback) = 0;
  // A non-blocking write that returns the byte count, possibly 0. Only write_some reports errors.
  virtual std::size_t try_write(std::string_view bytes) = 0;

  // Whether the kernel has bytes that are unread, or unacknowledged by the peer.
  [[nodiscard]] virtual bool has_unread() = 0;
  [[nodiscard]] virtual bool has_unacknowledged() = 0;

  virtual void shutdown_send() = 0;
  // Operations in flight complete with an error.
  virtual void close() = 0;
};

}  // namespace allot::net
