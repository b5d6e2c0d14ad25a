#include "common/net/dialer.h"

#include <boost/asio/ip/tcp.hpp>
#include <deque>

#include "common/net/limits.h"
#include "common/net/loop_impl.h"
#include "common/process/clock.h"

namespace allot::net {

using Tcp = asio::ip::tcp;

class Dialer::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(Loop& loop, Address address, std::shared_ptr<TlsContext> tls, DialCallback on_dial)
      : loop_(loop),
        address_(std::move(address)),
        tls_(std::move(tls)),
        on_dial_(std::move(on_dial)),
        resolver_(get_loop_executor(loop)),
        socket_(get_loop_executor(loop)),
        timer_(loop, [this] { shared_from_this()->fail("timed out"); }) {}

  void start() {
    ErrorCode is_name;
    const auto ip = asio::ip::make_address(address_.host, is_name);
    // DNS lookups share one thread, so an IP address must not queue behind a blocked lookup.
    if (is_name) {
      resolve();
      return;
    }
    remaining_endpoints_.emplace_back(ip, address_.port);
    connect();
  }

  void cancel_step() {
    ++step_generation_;
    timer_.cancel();
    resolver_.cancel();
    ErrorCode ignored;
    socket_.close(ignored);
    if (transport_) transport_->close();
  }

 private:
  // Starts a step's timeout. Returns a wrapper of `handler` that is a no-op after cancel_step().
  template <class Handler>
  auto start_step(const char* name, Duration timeout, Handler handler) {
    error_prefix_ = name;
    timer_.set_deadline(now() + timeout);
    return [self = shared_from_this(), generation = step_generation_,
            handler](const auto&... results) {
      if (self->step_generation_ == generation) handler(results...);
    };
  }

  void resolve() {
    resolver_.async_resolve(
        address_.host, std::to_string(address_.port), Tcp::resolver::numeric_service,
        start_step("cannot resolve the host", kResolveTimeout,
                   [this](ErrorCode error, const auto& results) {
                     remaining_endpoints_.assign(results.begin(), results.end());
                     error ? fail(error.message()) : connect();
                   }));
  }

  void connect() {
    const Tcp::endpoint endpoint = remaining_endpoints_.front();
    remaining_endpoints_.pop_front();
    socket_.async_connect(endpoint,
                          start_step("cannot connect", kStepTimeout, [this](ErrorCode error) {
                            error ? fail(error.message()) : start_handshake();
                          }));
  }

  void start_handshake() {
    remaining_endpoints_.clear();
    try {
      transport_ = Transport::create(loop_, UniqueFd(socket_.release()), tls_.get(), address_.host);
    } catch (const std::exception& error) {
      fail(error.what());
      return;
    }
    transport_->handshake(
        start_step("TLS failed", kStepTimeout, [this](const std::string& error_message) {
          error_message.empty() ? succeed() : fail(error_message);
        }));
  }

  void succeed() {
    timer_.cancel();
    on_dial_(std::exchange(transport_, nullptr), {});
  }

  void fail(const std::string& error_message) {
    cancel_step();
    remaining_endpoints_.empty() ? on_dial_(nullptr, error_prefix_ + (": " + error_message))
                                 : connect();
  }

  Loop& loop_;
  Address address_;
  std::shared_ptr<TlsContext> tls_;
  DialCallback on_dial_;
  asio::ip::basic_resolver<Tcp, Executor> resolver_;
  std::deque<Tcp::endpoint> remaining_endpoints_;
  asio::basic_stream_socket<Tcp, Executor> socket_;
  std::shared_ptr<Transport> transport_;
  Timer timer_;
  const char* error_prefix_ = "";
  unsigned step_generation_ = 0;
};

Dialer::Dialer(Loop& loop, Address address, std::shared_ptr<TlsContext> tls, DialCallback on_dial)
    : impl_(std::make_shared<Impl>(loop, std::move(address), std::move(tls), std::move(on_dial))) {
  impl_->start();
}

Dialer::~Dialer() { impl_->cancel_step(); }

}  // namespace allot::net
