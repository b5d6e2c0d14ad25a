#pragma once

#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

#include "common/base/units.h"
#include "common/net/address.h"
#include "common/net/tls.h"

namespace allot::http {

// Nothing was sent, so it is safe to retry on another server.
class UnreachableError : public virtual std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

// Request::io_timeout or Request::deadline expired. If that happened while connecting, the
// exception is also an UnreachableError, so catch that type first.
class TimeoutError : public virtual std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

// A blocking HTTP/1.1 client for one server, with a persistent connection. It runs on the caller's
// thread, one request at a time. Only cancel() is thread-safe.
class Client {
 public:
  static constexpr std::chrono::seconds kDefaultIoTimeout{15};

  using Headers = std::map<std::string, std::string>;

  struct Request {
    std::string method;
    std::string target;
    std::string body;
    Headers headers;
    // The timeout for connecting, and for each read and write.
    Duration io_timeout = kDefaultIoTimeout;
    Time deadline = kNever;                          // For the entire request, on allot::now().
    std::function<void(std::size_t bytes)> on_sent;  // Receives the total of body bytes sent.
    // Receives the body of a 200 reply in chunks, with no size limit. It may throw to abort.
    std::function<void(std::string_view chunk)> on_body;
  };

  struct Reply {
    int status = 0;
    Headers headers;  // With names in lower case.
    std::string body;
  };

  // `tls` is used only for an https URL, where null trusts the system's CAs.
  Client(const net::Url& url, std::shared_ptr<net::TlsContext> tls);
  ~Client();

  // Throws UnreachableError, TimeoutError or another std::runtime_error, and then reconnects for
  // the next request.
  Reply send(const Request& request);

  // Thread-safe and irreversible: the request in flight and all later ones fail immediately.
  void cancel();

 private:
  class Impl;
  std::indirect<Impl> impl_;
};

}  // namespace allot::http
