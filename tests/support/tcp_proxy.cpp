#include "tests/support/tcp_proxy.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <system_error>

#include "tests/support/api_client.h"

namespace allot::test {
namespace {

// `socket_function` is bind or connect.
bool call_with_loopback_address(decltype(connect) socket_function, const net::UniqueFd& socket,
                                int port) {
  constexpr int kOn = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &kOn, sizeof kOn);
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &kOn, sizeof kOn);
  const sockaddr_in address{
      AF_INET, htons(static_cast<std::uint16_t>(port)), {htonl(INADDR_LOOPBACK)}};
  return socket_function(socket.get(), reinterpret_cast<const sockaddr*>(&address),
                         sizeof address) == 0;
}

// Returns false once either side has closed.
bool forward_bytes(const net::UniqueFd& from, const net::UniqueFd& to) {
  std::array<char, 16384> bytes{};
  const ssize_t count = recv(from.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (count < 0) return errno == EAGAIN;
  return count > 0 && send(to.get(), bytes.data(), count, MSG_NOSIGNAL) == count;
}

std::string peek_bytes(const net::UniqueFd& from) {
  std::string bytes(1024, '\0');
  bytes.resize(
      std::max(ssize_t{0}, recv(from.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_PEEK)));
  return bytes;
}

}  // namespace

TcpProxy::TcpProxy(int target_port, std::chrono::microseconds poll_interval)
    : target_port_(target_port),
      port_(allocate_port()),
      listener_(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) {
  if (!call_with_loopback_address(bind, listener_, port_) ||
      listen(listener_.get(), SOMAXCONN) != 0) {
    throw std::system_error(errno, std::generic_category(), "TcpProxy cannot listen");
  }
  thread_ = std::jthread([this, poll_interval](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (!blocked_) forward_traffic();
      std::this_thread::sleep_for(poll_interval);
    }
  });
}

void TcpProxy::block_matching_traffic(std::string pattern) {
  const std::scoped_lock lock(mutex_);
  block_pattern_ = std::move(pattern);
}

void TcpProxy::unblock_traffic() {
  block_matching_traffic("");
  blocked_ = false;
}

void TcpProxy::forward_traffic() {
  accept_connection();
  std::unique_lock lock(mutex_);
  const std::string pattern = block_pattern_;
  lock.unlock();
  socket_pairs_.remove_if([&](SocketPair& pair) {
    if (pair.initial_bytes.empty()) pair.initial_bytes = peek_bytes(pair.client);
    if (!pattern.empty() && pair.initial_bytes.contains(pattern)) return false;
    return !forward_bytes(pair.client, pair.upstream) || !forward_bytes(pair.upstream, pair.client);
  });
}

void TcpProxy::accept_connection() {
  net::UniqueFd client(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (client.get() < 0) return;
  net::UniqueFd upstream(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (call_with_loopback_address(connect, upstream, target_port_))
    socket_pairs_.push_back({std::move(client), std::move(upstream)});
}

}  // namespace allot::test
