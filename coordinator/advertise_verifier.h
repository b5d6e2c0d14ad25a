#pragma once

#include "common/http/client.h"
#include "common/http/exchange.h"
#include "common/http/request.h"
#include "common/net/worker.h"

namespace allot::coordinator {

// Verifies that a cluster member's --advertise URL leads to this process, before the member joins
// and publishes it. Requests /healthz at that URL, with no token, and expects a random id that only
// this process sends. Used on the loop.
class AdvertiseVerifier {
 public:
  struct Options {
    net::Url url;
    std::shared_ptr<net::TlsContext> trust;  // Null for the system's CA certificates.
    std::string certificate_file;  // This server's certificate, also trusted; may be empty.
  };

  // Probes until it succeeds, and then runs `on_verified` on the loop.
  AdvertiseVerifier(net::Loop& loop, Options options, net::Task on_verified);

  // Serves requests until then: /healthz, and a 503 with the probe error for all other paths.
  void handle_request(const http::Request& request, http::Exchange& exchange) const;

 private:
  struct ProbeError {
    std::string_view summary;  // Contains no address, because /readyz needs no token.
    std::string detail;
  };

  void start_probe();
  // These two run on the worker.
  [[nodiscard]] std::optional<ProbeError> run_probe() const;
  [[nodiscard]] std::optional<ProbeError> request_instance_id(
      std::shared_ptr<net::TlsContext> trust) const;
  void handle_probe_result(std::optional<ProbeError> error);

  net::Loop& loop_;
  const Options options_;
  const std::string instance_id_;
  net::Task on_verified_;
  ProbeError last_error_{"it is being probed"};
  net::Timer probe_timer_;
  net::Worker worker_;
};

}  // namespace allot::coordinator
