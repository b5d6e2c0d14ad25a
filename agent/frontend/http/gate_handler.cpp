#include "agent/frontend/http/gate_handler.h"

#include <absl/strings/str_split.h>

#include <format>

#include "agent/frontend/http/responses.h"
#include "common/http/request.h"
#include "common/process/clock.h"

namespace allot::agent::api {

GateReader::Status GateReader::read_request(std::string_view path, ClientKeyResolver& keys,
                                            const Catalog& catalog) {
  if (!read_budget_names(path)) return Status::kTooManyBudgets;
  for (CheckItem& item : items_) {
    failed_budget_name_ = item.budget;
    const auto& budget_state = catalog.find(item.budget);
    if (!budget_state) return Status::kUnknownBudget;
    const Budget& budget = *budget_state->budget;
    if (budget.kind == Kind::kConcurrency) return Status::kConcurrencyBudget;
    if (budget.per_key) item.key = keys.resolve_key(budget.key_header);
  }
  return Status::kOk;
}

// The rest of `path` is the client's own, so it is not decoded.
bool GateReader::read_budget_names(std::string_view path) {
  path.remove_prefix(kGatePrefix.size());
  const std::string_view raw = path.substr(0, path.find('/'));
  const std::string_view names = http::decode_path_segment(raw, decoded_).value_or(raw);
  items_.clear();
  for (const auto name : absl::StrSplit(absl::string_view(names.data(), names.size()), ',')) {
    if (items_.size() == kMaxCheckItems) return false;
    // Truncated to a length that no valid name has.
    const std::string_view budget(name.data(), std::min(name.size(), kMaxNameBytes + 1));
    items_.push_back({.budget = budget, .key = kUnidentifiedKey});
  }
  return true;
}

class GateHandler::BufferedRequest {
 public:
  BufferedRequest(const http::Request& request, std::size_t& total_bytes)
      : path_(request.path),
        header_lines_(request.header_lines),
        peer_(request.peer_ip),
        total_bytes_(total_bytes) {
    total_bytes_ += size();
  }
  BufferedRequest(const BufferedRequest&) = delete;
  BufferedRequest& operator=(const BufferedRequest&) = delete;
  ~BufferedRequest() { total_bytes_ -= size(); }

  [[nodiscard]] http::Request to_request() const {
    return {.path = path_, .header_lines = header_lines_, .peer_ip = peer_, .now = now()};
  }

 private:
  [[nodiscard]] std::size_t size() const { return path_.size() + header_lines_.size(); }

  std::string path_;
  std::string header_lines_;
  std::string peer_;
  std::size_t& total_bytes_;
};

GateHandler::GateHandler(runtime::Runtime& runtime, std::size_t loop_index,
                         std::size_t trusted_hops)
    : runtime_(runtime),
      trusted_hops_(trusted_hops),
      pending_requests_(runtime, loop_index,
                        [this](PendingRequest& pending, const Decision& decision) {
                          resume_request(pending, decision);
                        }) {}

void GateHandler::handle_request(const http::Request& request, http::Exchange& exchange) {
  decide_request(request, buffered_bytes_ < kMaxBufferedBytes, exchange,
                 [&] { return exchange.defer(); });
}

void GateHandler::decide_request(const http::Request& request, bool may_buffer,
                                 http::Responder& responder, DeferCallback defer) {
  using enum GateReader::Status;
  ClientKeyResolver keys(request, trusted_hops_);
  const auto status =
      runtime_.with_read_lock(pending_requests_.get_reader_index(), [&](const Agent& core) {
        return reader_.read_request(request.path, keys, core.get_catalog());
      });
  if (status == kOk) {
    const Decision* decision = pending_requests_.submit_check(
        {.items = reader_.get_items()}, request.now,
        [&](RequestId id) { return PendingRequest{defer_reply(id, defer)}; });
    if (decision != nullptr) write_gate_response(*decision, responder);
  } else if (status == kTooManyBudgets) {
    responder.send_problem(400, std::format("the gate takes at most {} budgets", kMaxCheckItems));
  } else if (status == kConcurrencyBudget) {
    responder.send_problem(
        400, std::format("'{}' is a concurrency budget, which the gate cannot release",
                         reader_.get_failed_budget_name()));
  } else if (may_buffer) {
    probe_budget(request, responder, defer);
  } else {
    write_error_response(CheckError::kUnknownBudget, reader_.get_failed_budget_name(), responder);
  }
}

// A peek makes the core wait for a catalog update, and spends nothing under the wrong key.
void GateHandler::probe_budget(const http::Request& request, http::Responder& responder,
                               DeferCallback defer) {
  const CheckItem probe{.budget = reader_.get_failed_budget_name(), .key = kUnidentifiedKey};
  const Decision* decision = pending_requests_.submit_check(
      {.items = {&probe, 1}, .peek = true}, request.now, [&](RequestId request_id) {
        return PendingRequest{defer_reply(request_id, defer),
                              std::make_shared<BufferedRequest>(request, buffered_bytes_)};
      });
  if (decision == nullptr) return;
  if (decision->error == CheckError::kNone) {
    decide_request(request, false, responder, defer);
  } else {
    write_gate_response(*decision, responder);
  }
}

http::DeferredReply GateHandler::defer_reply(RequestId request_id, DeferCallback defer) {
  http::DeferredReply reply = defer();
  reply.on_hang_up(net::HangUp::kClosed,
                   [this, request_id] { pending_requests_.cancel_request(request_id); });
  return reply;
}

void GateHandler::resume_request(PendingRequest& pending, const Decision& decision) {
  runtime_.release_permits(decision);
  if (pending.buffered && decision.error == CheckError::kNone) {
    decide_request(pending.buffered->to_request(), false, pending.reply,
                   [&] { return std::move(pending.reply); });
  } else {
    write_gate_response(decision, pending.reply);
  }
}

}  // namespace allot::agent::api
