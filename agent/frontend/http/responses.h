#pragma once

#include <string_view>

#include "agent/core/check.h"
#include "agent/runtime/ticket_signer.h"
#include "common/http/exchange.h"

// Encodes HTTP responses. Only an error response allocates.
namespace allot::agent::api {

// For /v1/check.
void write_check_response(const Decision& decision, const runtime::TicketSigner& signer,
                          http::Responder& responder);
// For /v1/gate: headers, and no body.
void write_gate_response(const Decision& decision, http::Responder& responder);
// For /v1/settle and /v1/charge. `budget` is used in the error message, and may be empty.
void write_spending_response(CheckError error, std::string_view budget, http::Responder& responder);

// `error` must not be kNone.
void write_error_response(CheckError error, std::string_view budget, http::Responder& responder);
// Sends a 405. `allowed` is a list such as "GET, HEAD".
void reject_method(std::string_view allowed, http::Responder& responder);

}  // namespace allot::agent::api
