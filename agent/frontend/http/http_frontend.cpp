#include "agent/frontend/http/http_frontend.h"

#include <absl/cleanup/cleanup.h>

#include <format>

#include "agent/frontend/http/responses.h"
#include "agent/frontend/shared/metrics_snapshot.h"
#include "common/net/address.h"
#include "common/process/log.h"
#include "common/process/metrics.h"

namespace allot::agent::api {
namespace {

// Further concurrent scrapes get a 503.
constexpr int kMaxConcurrentScrapes = 8;

constexpr std::string_view kOpenApi =
#include "openapi.inc"
    ;

bool is_cross_site_request(const http::Request& request) {
  bool is_cross_site = request.get_header("Sec-Fetch-Site").value == "cross-site";
  request.for_each_header("Origin", [&](std::string_view origin) {
    is_cross_site = is_cross_site || !net::is_loopback_url(origin);
  });
  return is_cross_site;
}

// A proxy forwards its client's Origin to the gate. A web page cannot impersonate a proxy:
// X-Forwarded-For needs a CORS preflight, which the agent never grants, and a browser cannot open a
// unix socket.
bool is_from_proxy(const http::Request& request) {
  return request.peer_ip.empty() || request.get_header("X-Forwarded-For").count > 0;
}

}  // namespace

HttpFrontend::PerLoopState::PerLoopState(runtime::Runtime& runtime, std::size_t loop_index,
                                         std::size_t trusted_hops)
    : pending_checks(runtime, loop_index,
                     [&runtime](http::DeferredReply& reply, const Decision& decision) {
                       write_check_response(decision, runtime.get_signer(), reply);
                     }),
      gate_handler(runtime, loop_index, trusted_hops) {}

HttpFrontend::HttpFrontend(runtime::Runtime& runtime, const runtime::FrontendListeners& listeners,
                           std::size_t trusted_hops)
    : runtime_(runtime), listeners_(listeners) {
  for (std::size_t i = 0; i < runtime.get_loop_group().get_loops().size(); ++i) {
    loop_states_.emplace_back(runtime, i, trusted_hops);
  }
}

net::ProtocolFactory HttpFrontend::make_protocol_factory() {
  return http::make_protocol_factory(std::bind_front(&HttpFrontend::handle_request, this),
                                     kMaxBodyBytes);
}

net::ProtocolFactory HttpFrontend::make_metrics_protocol_factory() {
  const auto handler = [this](const http::Request& request, http::Exchange& exchange) {
    if (serve_health(request, exchange) || serve_metrics(request, exchange)) return;
    exchange.send_problem(404, "this address serves only /metrics, /healthz and /readyz");
  };
  return http::make_protocol_factory(handler, 0);
}

void HttpFrontend::handle_request(const http::Request& request, http::Exchange& exchange) {
  static constexpr http::Header kChallenge{"WWW-Authenticate", "Bearer"};
  if (serve_health(request, exchange)) return;
  if (is_authorized(request)) {
    route_request(request, exchange);
  } else {
    exchange.send_problem(401, "send a client token, as 'Authorization: Bearer' or 'Allot-Token'",
                          {&kChallenge, 1});
  }
}

void HttpFrontend::route_request(const http::Request& request, http::Exchange& exchange) {
  const bool is_gate = request.path.starts_with(kGatePrefix);
  const bool rejects_cross_site =
      is_gate ? !listeners_.needs_token() && !is_from_proxy(request) : listeners_.trusts_loopback();
  if (rejects_cross_site && is_cross_site_request(request)) {
    exchange.send_problem(
        403, std::format("Origin or Sec-Fetch-Site shows a web page of another site; to serve one, "
                         "give --client-token-file or {}",
                         is_gate ? "have the proxy that calls the gate set X-Forwarded-For"
                                 : "--no-client-auth"));
  } else if (is_gate) {
    loop_states_[request.loop_index].gate_handler.handle_request(request, exchange);
  } else if (request.path == "/v1/check") {
    handle_check(request, exchange);
  } else if (request.path == "/v1/settle" || request.path == "/v1/charge") {
    handle_settle_or_charge(request, exchange);
  } else if (request.path == "/openapi.json") {
    request.is_get() ? exchange.send({200, http::kJson, kOpenApi})
                     : reject_method("GET, HEAD", exchange);
  } else if (!serve_metrics(request, exchange)) {
    exchange.send_problem(
        404,
        std::format("there is nothing at {}; an agent serves /v1/check, /v1/settle, /v1/charge, "
                    "/v1/gate/{{budgets}}, /healthz, /readyz, /metrics, /openapi.json",
                    quote_untrusted(request.path)));
  }
}

// A proxy may add its Allot-Token beside one from its client, so any valid one is sufficient.
bool HttpFrontend::is_authorized(const http::Request& request) const {
  if (!listeners_.needs_token()) return true;
  bool accepted = false;
  request.for_each_header("Allot-Token", [&](std::string_view token) {
    accepted = accepted || listeners_.accepts_token(token);
  });
  return accepted || listeners_.accepts_token(request.get_bearer_token());
}

void HttpFrontend::handle_check(const http::Request& request, http::Exchange& exchange) {
  if (!request.is_get() && request.method != "POST")
    return reject_method("GET, HEAD, POST", exchange);
  PerLoopState& state = loop_states_[request.loop_index];
  auto check = state.reader.read_check(request.query, request.body);
  if (!check) return exchange.send_problem(400, state.reader.get_error());
  if (request.method == "HEAD") check = Check{.items = check->items, .peek = true};
  const auto defer_reply = [&](RequestId request_id) {
    http::DeferredReply reply = exchange.defer();
    // A client that has half-closed its connection may still expect a prompt reply. But it cannot
    // be told from a disconnected one, for which a long wait would waste tokens.
    const auto event =
        check->max_wait > Duration() ? net::HangUp::kStoppedSending : net::HangUp::kClosed;
    reply.on_hang_up(event, [&state, request_id] {
      if (auto cancelled = state.pending_checks.cancel_request(request_id))
        cancelled->send_problem(408,
                                "the client closed its side of the connection during 'wait_ms'");
    });
    return reply;
  };
  if (const Decision* decision =
          state.pending_checks.submit_check(*check, request.now, defer_reply))
    write_check_response(*decision, runtime_.get_signer(), exchange);
}

void HttpFrontend::handle_settle_or_charge(const http::Request& request, http::Exchange& exchange) {
  if (request.method != "POST") return reject_method("POST", exchange);
  RequestReader& reader = loop_states_[request.loop_index].reader;
  if (request.path == "/v1/settle") {
    if (const auto settle = reader.read_settle(request.query, request.body)) {
      const CheckError error = runtime_.settle(settle->ticket, settle->costs, request.now);
      return write_spending_response(error, {}, exchange);
    }
  } else if (const auto charge = reader.read_charge(request.query, request.body)) {
    const CheckError error = runtime_.charge(charge->item, charge->id, request.now);
    return write_spending_response(error, charge->item.budget, exchange);
  }
  exchange.send_problem(400, reader.get_error());
}

bool HttpFrontend::serve_health(const http::Request& request, http::Exchange& exchange) {
  const bool is_readiness = request.path == "/readyz";
  if (!is_readiness && request.path != "/healthz") return false;
  if (!request.is_get()) {
    reject_method("GET, HEAD", exchange);
  } else if (is_readiness && !runtime_.is_ready(runtime::ReaderIndex{request.loop_index})) {
    write_error_response(CheckError::kNotReady, {}, exchange);
  } else {
    exchange.send({200, "text/plain", "ok\n"});
  }
  return true;
}

bool HttpFrontend::serve_metrics(const http::Request& request, http::Exchange& exchange) {
  if (request.path != "/metrics") return false;
  if (request.is_get()) {
    start_scrape(request.loop_index, exchange);
  } else {
    reject_method("GET, HEAD", exchange);
  }
  return true;
}

void HttpFrontend::start_scrape(std::size_t loop_index, http::Exchange& exchange) {
  absl::Cleanup in_flight_guard = [this] { --scrapes_in_flight_; };
  if (++scrapes_in_flight_ > kMaxConcurrentScrapes) {
    exchange.send_problem(503, "too many scrapes at once");
    return;
  }
  auto snapshot = runtime_.with_read_lock(runtime::ReaderIndex{loop_index}, snapshot_metrics);
  worker_.post([loop = runtime_.get_loop_group().get_loops()[loop_index],
                render = std::move(snapshot), reply = exchange.defer(),
                guard = std::move(in_flight_guard)]() mutable {
    // `reply` must be destroyed on its loop, so it is posted back even if rendering throws.
    std::optional<std::string> prepared;
    const absl::Cleanup post_reply = [&] {
      loop->post([bytes = std::move(prepared), deferred = std::move(reply)]() mutable {
        if (bytes) deferred.send_prepared(std::move(*bytes));
      });
    };
    prepared = reply.prepare({200, kMetricsContentType, render()});
  });
}

}  // namespace allot::agent::api
