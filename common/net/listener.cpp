#include "common/net/listener.h"

#include <spdlog/spdlog.h>

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <cstring>
#include <filesystem>
#include <format>

#include "common/net/connection.h"
#include "common/net/loop_impl.h"
#include "common/process/clock.h"

namespace allot::net {
namespace {

using GenericProtocol = asio::generic::stream_protocol;

constexpr int kAcceptBatchSize = 64;
constexpr Duration kWarningInterval = std::chrono::seconds(10);

GenericProtocol::endpoint resolve_endpoint(Loop& loop, const Address& address) {
  if (address.is_unix()) return asio::local::stream_protocol::endpoint(address.path);
  const auto results =
      asio::ip::tcp::resolver(get_loop_executor(loop))
          .resolve(address.host, std::to_string(address.port), asio::ip::tcp::resolver::passive);
  // Prefers IPv4, which every client tries.
  const auto v4 = std::find_if(results.begin(), results.end(),
                               [](auto& result) { return result.endpoint().address().is_v4(); });
  return (v4 != results.end() ? v4 : results.begin())->endpoint();
}

asio::ip::tcp::endpoint to_tcp_endpoint(const GenericProtocol::endpoint& endpoint) {
  asio::ip::tcp::endpoint tcp;
  std::memcpy(tcp.data(), endpoint.data(), std::min(endpoint.size(), tcp.capacity()));
  return tcp;
}

std::string format_peer_ip(const GenericProtocol::endpoint& peer) {
  const auto ip = to_tcp_endpoint(peer).address();
  if (ip.is_v4() || !ip.to_v6().is_v4_mapped()) return ip.to_string();
  return asio::ip::make_address_v4(asio::ip::v4_mapped, ip.to_v6()).to_string();
}

// Removes a socket file that has no listener. Any other file at `path` makes bind fail.
void remove_if_stale(const std::string& path, const GenericProtocol::endpoint& endpoint) {
  std::error_code ignored;
  if (!std::filesystem::is_socket(std::filesystem::symlink_status(path, ignored))) return;
  const UniqueFd probe(::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (::connect(probe.get(), endpoint.data(), static_cast<socklen_t>(endpoint.size())) != 0 &&
      errno == ECONNREFUSED) {
    ::unlink(path.c_str());
  }
}

}  // namespace

// A listening TCP or unix socket. Its pending wait keeps it alive until close().
class Acceptor : public std::enable_shared_from_this<Acceptor> {
 public:
  using AcceptCallback = std::move_only_function<void(UniqueFd socket, std::string peer_ip)>;

  Acceptor(Loop& loop, Address address, AcceptCallback on_accept)
      : address_(std::move(address)),
        on_accept_(std::move(on_accept)),
        socket_(get_loop_executor(loop)),
        retry_timer_(loop, [this] { wait_for_clients(); }) {
    try {
      listen(resolve_endpoint(loop, address_));
    } catch (const boost::system::system_error& error) {
      throw std::runtime_error(
          std::format("cannot listen on {}: {}", address_.to_string(), error.code().message()));
    }
  }

  [[nodiscard]] const Address& get_address() const { return address_; }

  // Waits for readability instead of using async_accept, which would bind the socket to this loop.
  void wait_for_clients() {
    socket_.async_wait(asio::socket_base::wait_read, [self = shared_from_this()](ErrorCode) {
      if (!self->socket_.is_open()) return;
      self->accept_batch(kAcceptBatchSize) ? self->wait_for_clients() : self->schedule_retry();
    });
  }

  // Returns false, with errno set, if the system is temporarily out of resources.
  bool accept_batch(int count) {
    for (; count > 0; --count) {
      GenericProtocol::endpoint peer;
      auto size = static_cast<socklen_t>(peer.capacity());
      UniqueFd client(::accept4(socket_.native_handle(), peer.data(), &size, SOCK_CLOEXEC));
      if (client.get() < 0) return errno == EAGAIN || errno == ECONNABORTED || errno == EINTR;
      peer.resize(size);
      on_accept_(std::move(client), address_.is_unix() ? "" : format_peer_ip(peer));
    }
    return true;
  }

  void close() {
    if (!socket_.is_open()) return;
    // Unlinks before closing, while no other process can have bound the path.
    if (address_.is_unix()) ::unlink(address_.path.c_str());
    ErrorCode ignored;
    socket_.close(ignored);
  }

 private:
  void listen(const GenericProtocol::endpoint& endpoint) {
    if (address_.is_unix()) remove_if_stale(address_.path, endpoint);
    socket_.open(endpoint.protocol());
    socket_.set_option(asio::socket_base::reuse_address(true));
    socket_.non_blocking(true);
    socket_.bind(endpoint);
    socket_.listen();
    if (!address_.is_unix()) address_.port = to_tcp_endpoint(socket_.local_endpoint()).port();
  }

  void schedule_retry() {
    const std::string error_message = std::generic_category().message(errno);
    if (now() >= next_warning_at_) {
      spdlog::warn("cannot accept connections on {}: {}", address_.to_string(), error_message);
      next_warning_at_ = now() + kWarningInterval;
    }
    retry_timer_.set_deadline(now() + kAcceptRetryDelay);
  }

  Address address_;
  AcceptCallback on_accept_;
  asio::basic_socket_acceptor<GenericProtocol, Executor> socket_;
  Timer retry_timer_;
  Time next_warning_at_;
};

Listener::Listener(const std::vector<Loop*>& loops, const Address& address,
                   ProtocolFactory make_protocol, ListenerOptions options)
    : state_(std::make_shared<ListenerState>(std::move(options), std::move(make_protocol))),
      acceptor_(std::make_shared<Acceptor>(*loops.at(0), address,
                                           std::bind_front(&Listener::dispatch_connection, this))),
      drain_timer_(*loops[0], [this] { check_drain(); }) {
  for (Loop* loop : loops) sets_.push_back(std::make_shared<ConnectionSet>(*loop, state_));
  acceptor_->wait_for_clients();
}

// Each set must be destroyed on its loop, so the last reference is moved there.
Listener::~Listener() {
  sets_.front()->close_all();
  for (auto& owned_set : sets_) {
    Loop& loop = owned_set->get_loop();
    loop.post([set = std::move(owned_set)] { set->close_all(); });
  }
  acceptor_->close();
}

const Address& Listener::get_address() const { return acceptor_->get_address(); }

std::size_t Listener::get_connection_count() const { return state_->connection_count; }

void Listener::drain(Time deadline, Task on_drained) {
  // Connections in the kernel's backlog are already established, so they are served too.
  acceptor_->accept_batch(SOMAXCONN);
  acceptor_->close();
  drain_deadline_ = deadline;
  on_drained_ = std::move(on_drained);
  post_to_sets(&ConnectionSet::drain);
  drain_timer_.set_deadline(now());
}

void Listener::close_after_stop() {
  for (const auto& set : sets_) set->close_all();
}

void Listener::dispatch_connection(UniqueFd socket, std::string ip) {
  const std::size_t limit = state_->options.max_connections;
  if (get_connection_count() >= limit + kMaxPendingRejections) return;
  const bool over_limit = state_->connection_count++ >= limit;
  PeerInfo peer{std::move(ip), dispatch_count_++ % sets_.size()};
  const auto& set = sets_[peer.loop_index];
  set->get_loop().post([set, socket = std::move(socket), peer, over_limit]() mutable {
    set->add(std::move(socket), std::move(peer), over_limit);
  });
}

void Listener::post_to_sets(void (ConnectionSet::*action)()) {
  for (const auto& set : sets_) set->get_loop().post([set, action] { (*set.*action)(); });
}

void Listener::check_drain() {
  if (get_connection_count() > 0 && now() < drain_deadline_) {
    drain_timer_.set_deadline(std::min(now() + kDrainCheckInterval, drain_deadline_));
    return;
  }
  post_to_sets(&ConnectionSet::close_all);
  std::exchange(on_drained_, nullptr)();
}

}  // namespace allot::net
