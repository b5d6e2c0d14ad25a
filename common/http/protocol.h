#pragma once

#include <functional>

#include "common/http/exchange.h"
#include "common/http/request.h"
#include "common/net/protocol.h"

namespace allot::http {

// Runs on the connection's loop, so possibly on several threads concurrently. If it throws or does
// not reply, the client receives a 500.
using Handler = std::function<void(const Request&, Exchange&)>;

// Receives the head of a request whose body exceeds the default limit, and returns its limit.
using BodyLimitCallback = std::function<std::size_t(const Request&)>;

// Returns the HTTP/1.1 protocol for a net::Listener. A body larger than `max_body_bytes` is
// rejected with 413, unless `get_body_limit` allows it.
net::ProtocolFactory make_protocol_factory(Handler handler, std::size_t max_body_bytes,
                                           BodyLimitCallback get_body_limit = {});

}  // namespace allot::http
