#include "agent/frontend/http/responses.h"

#include "agent/frontend/shared/decision_format.h"
#include "agent/frontend/shared/fixed_string.h"
#include "agent/frontend/shared/rate_limit_headers.h"
#include "common/budget/budget.h"

namespace allot::agent::api {
namespace {

using runtime::ceil_milliseconds;
using runtime::ceil_seconds;

// Budget names need no escaping, in JSON or in a header.
using BodyBuffer = FixedString<kMaxNameBytes + 384>;
using NumberBuffer = FixedString<24>;

constexpr http::Header kNoStore{"Cache-Control", "no-store"};

int to_http_status(CheckError error) {
  if (error == CheckError::kNotReady || error == CheckError::kOverloaded) return 503;
  return error == CheckError::kUnknownBudget || error == CheckError::kUnknownTicket ? 404 : 400;
}

void write_decision_fields(const Decision& decision, const ItemDecision& item, BodyBuffer& body) {
  if (decision.allowed) {
    body << R"({"allowed":true)";
  } else {
    body << R"({"allowed":false,"reason":")" << runtime::get_reason_name(item.reason)
         << R"(","budget":")" << item.budget << "\"";
  }
  body << R"(,"limit":)" << item.limit.count() << R"(,"remaining":)" << item.remaining.count();
  if (decision.degraded) body << R"(,"degraded":true)";
  if (decision.shadow_denied) body << R"(,"shadow_denied":true)";
}

}  // namespace

void write_check_response(const Decision& decision, const runtime::TicketSigner& signer,
                          http::Responder& responder) {
  if (decision.error != CheckError::kNone) {
    write_error_response(decision.error, decision.failed_budget_name, responder);
    return;
  }
  const ItemDecision& item = decision.items[decision.primary_item_index];
  const bool retry = !decision.allowed && item.retry_after != kForever;
  BodyBuffer body;
  NumberBuffer seconds;
  write_decision_fields(decision, item, body);
  if (retry) {
    body << R"(,"retry_after_ms":)" << ceil_milliseconds(item.retry_after);
    seconds << ceil_seconds(item.retry_after);
  }
  if (decision.ticket)
    body << R"(,"ticket":")" << signer.sign_ticket(*decision.ticket).get_view() << "\"";
  body << "}\n";
  const std::array headers{kNoStore, http::Header{"Retry-After", seconds.get_view()}};
  responder.send({decision.allowed ? 200 : 429, http::kJson, body.get_view(),
                  std::span(headers).first(retry ? 2 : 1)});
}

void write_gate_response(const Decision& decision, http::Responder& responder) {
  if (decision.error == CheckError::kOverloaded) {
    const std::array headers{kNoStore, http::Header{"Retry-After", "1"}};
    responder.send({.status = 429, .headers = headers});
    return;
  }
  if (decision.error != CheckError::kNone) {
    write_error_response(decision.error, decision.failed_budget_name, responder);
    return;
  }
  RateLimitHeaders limit_headers;
  NumberBuffer seconds;
  const ItemDecision& primary = decision.items[decision.primary_item_index];
  for (const ItemDecision& item : decision.items) {
    if (is_reported(item, primary)) limit_headers.add_item(item);
  }
  if (!decision.allowed) seconds << get_retry_seconds(primary);
  const std::array headers{kNoStore, http::Header{"RateLimit-Policy", limit_headers.get_policy()},
                           http::Header{"RateLimit", limit_headers.get_state()},
                           http::Header{"Retry-After", seconds.get_view()}};
  responder.send({.status = decision.allowed ? 200 : 429,
                  .headers = std::span(headers).first(decision.allowed ? 3 : 4)});
}

void write_spending_response(CheckError error, std::string_view budget,
                             http::Responder& responder) {
  if (error == CheckError::kNone) {
    responder.send({200, http::kJson, "{\"ok\":true}\n", {&kNoStore, 1}});
  } else {
    write_error_response(error, budget, responder);
  }
}

void write_error_response(CheckError error, std::string_view budget, http::Responder& responder) {
  responder.send_problem(to_http_status(error), runtime::format_check_error(error, budget),
                         {&kNoStore, 1});
}

void reject_method(std::string_view allowed, http::Responder& responder) {
  const http::Header allow{"Allow", allowed};
  responder.send_problem(405, "this path takes only " + std::string(allowed), {&allow, 1});
}

}  // namespace allot::agent::api
