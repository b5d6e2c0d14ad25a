#include "coordinator/advertise_verifier.h"

#include <openssl/ssl.h>
#include <spdlog/spdlog.h>

#include <format>

#include "common/process/clock.h"
#include "common/process/random.h"
#include "coordinator/api/problem.h"

namespace allot::coordinator {
namespace {

constexpr Duration kProbeTimeout = std::chrono::seconds(2);
constexpr Duration kProbeInterval = std::chrono::milliseconds(500);
constexpr const char* kInstanceHeader = "allot-instance";

// Trusts the certificates in `certificate_file` regardless of issuer. The host name is still
// checked.
std::shared_ptr<net::TlsContext> make_pinned_trust(const std::string& certificate_file) {
  auto trust = net::TlsContext::make_client(certificate_file);
  X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(trust->get_native_handle().get()),
                              X509_V_FLAG_PARTIAL_CHAIN);
  return trust;
}

}  // namespace

AdvertiseVerifier::AdvertiseVerifier(net::Loop& loop, Options options, net::Task on_verified)
    : loop_(loop),
      options_(std::move(options)),
      instance_id_(std::format("{:016x}", get_secure_random())),
      on_verified_(std::move(on_verified)),
      probe_timer_(loop, [this] { start_probe(); }) {
  probe_timer_.set_deadline(now());
}

void AdvertiseVerifier::handle_request(const http::Request& request,
                                       http::Exchange& exchange) const {
  if (request.is_get() && request.path == "/healthz") {
    const std::array headers{http::Header{kInstanceHeader, instance_id_}};
    return exchange.send({200, "text/plain", "ok\n", headers});
  }
  exchange.send_problem(
      api::kUnavailable.status,
      std::format("the coordinator takes no shards until its --advertise URL leads to itself: {}",
                  last_error_.summary),
      {}, api::kUnavailable.code);
}

void AdvertiseVerifier::start_probe() {
  worker_.post([this] { loop_.post([this, error = run_probe()] { handle_probe_result(error); }); });
}

std::optional<AdvertiseVerifier::ProbeError> AdvertiseVerifier::run_probe() const {
  if (options_.url.tls && !options_.certificate_file.empty()) {
    try {
      return request_instance_id(make_pinned_trust(options_.certificate_file));
    } catch (const std::exception& error) {
      // A reverse proxy may present another certificate.
      spdlog::debug("the probe that trusts --tls-cert failed: {}", error.what());
    }
  }
  try {
    return request_instance_id(options_.trust);
  } catch (const std::exception& error) {
    return ProbeError{"the request to it fails", error.what()};
  }
}

std::optional<AdvertiseVerifier::ProbeError> AdvertiseVerifier::request_instance_id(
    std::shared_ptr<net::TlsContext> trust) const {
  http::Client client(options_.url, std::move(trust));
  http::Client::Reply reply =
      client.send({.method = "GET", .target = "/healthz", .deadline = now() + kProbeTimeout});
  if (reply.headers[kInstanceHeader] == instance_id_) return std::nullopt;
  return ProbeError{"another server answers there", std::format("status {}", reply.status)};
}

void AdvertiseVerifier::handle_probe_result(std::optional<ProbeError> error) {
  if (!error) return on_verified_();
  if (error->detail != last_error_.detail) {
    spdlog::error(
        "taking no shards until --advertise {} leads to this coordinator: {} ({}); trying again",
        options_.url.to_string(), error->summary, error->detail);
  }
  last_error_ = *std::move(error);
  probe_timer_.set_deadline(now() + kProbeInterval);
}

}  // namespace allot::coordinator
