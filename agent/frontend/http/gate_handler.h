#pragma once

#include <memory>

#include "agent/frontend/shared/client_key_resolver.h"
#include "agent/frontend/shared/pending_request_table.h"
#include "common/http/protocol.h"

namespace allot::agent::api {

inline constexpr std::string_view kGatePrefix = "/v1/gate/";

// Parses a gate request into check items. It does not allocate in the steady state.
class GateReader {
 public:
  enum class Status : std::uint8_t {
    kOk,
    kUnknownBudget,      // The items have budget names, but not the client's keys.
    kConcurrencyBudget,  // Unsupported, because nothing would settle the ticket.
    kTooManyBudgets,
  };

  // `path` starts with kGatePrefix.
  Status read_request(std::string_view path, ClientKeyResolver& keys, const Catalog& catalog);

  // These are views of the arguments and the reader, valid until the next read_request().
  [[nodiscard]] std::span<const CheckItem> get_items() const { return items_; }
  [[nodiscard]] std::string_view get_failed_budget_name() const { return failed_budget_name_; }

 private:
  bool read_budget_names(std::string_view path);

  std::string decoded_;
  std::inplace_vector<CheckItem, kMaxCheckItems> items_;
  std::string_view failed_budget_name_;
};

// The maximum bytes of BufferedRequests on one loop. Beyond it, an unknown budget is a 404 at once.
inline constexpr std::size_t kMaxBufferedBytes = std::size_t{4} << 20;

// Serves /v1/gate on one loop.
class GateHandler {
 public:
  GateHandler(runtime::Runtime& runtime, std::size_t loop_index, std::size_t trusted_hops);

  void handle_request(const http::Request& request, http::Exchange& exchange);

 private:
  // A copy of a request for an unknown budget, which may just have been created. The budget names
  // the key's header, so the request is read again after the next catalog update.
  class BufferedRequest;
  struct PendingRequest {
    http::DeferredReply reply;
    std::shared_ptr<BufferedRequest> buffered;
  };
  using DeferCallback = std::function_ref<http::DeferredReply()>;

  void decide_request(const http::Request& request, bool may_buffer, http::Responder& responder,
                      DeferCallback defer);
  void probe_budget(const http::Request& request, http::Responder& responder, DeferCallback defer);
  http::DeferredReply defer_reply(RequestId request_id, DeferCallback defer);
  void resume_request(PendingRequest& pending, const Decision& decision);

  runtime::Runtime& runtime_;
  std::size_t trusted_hops_;
  GateReader reader_;
  std::size_t buffered_bytes_ = 0;
  runtime::PendingRequestTable<PendingRequest> pending_requests_;
};

}  // namespace allot::agent::api
