#include "agent/frontend/envoy/envoy_frontend.h"

#include <absl/container/flat_hash_map.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <format>

#include "agent/frontend/envoy/check_plan.h"
#include "agent/frontend/envoy/grpc_session.h"
#include "agent/frontend/shared/decision_format.h"
#include "agent/frontend/shared/pending_request_table.h"
#include "common/process/clock.h"
#include "common/process/log.h"

namespace allot::agent::envoy {
namespace {

constexpr int kMaxDescriptors = 256;
constexpr Duration kWarningInterval = std::chrono::minutes(1);
// A reused protobuf message retains its memory, so it is replaced after a larger request.
constexpr std::size_t kMaxRetainedRequestBytes = 2 * net::kKiB;

std::string format_concurrency_error(const CheckPlan& plan) {
  return std::format("'{}' is a concurrency budget, which Envoy cannot release",
                     plan.get_matches().back().budget);
}

// Returns false if the call has failed. A budget that was deleted after it matched is skipped.
bool apply_decision(const Decision& decision, CheckPlan& plan, GrpcCall* call) {
  if (decision.error == CheckError::kNone) {
    plan.record_decision(decision);
  } else if (decision.error != CheckError::kUnknownBudget ||
             !plan.skip_budget(decision.failed_budget_name)) {
    if (call != nullptr) {
      call->send_error(GrpcStatus::kUnavailable,
                       runtime::format_check_error(decision.error, decision.failed_budget_name));
    }
    return false;
  }
  return true;
}

}  // namespace

// Serves ShouldRateLimit and the health check on one loop.
class EnvoyFrontend::PerLoopState final : public GrpcService {
 public:
  PerLoopState(runtime::Runtime& runtime, const runtime::FrontendListeners& listeners,
               std::size_t loop_index)
      : runtime_(runtime),
        listeners_(listeners),
        pending_requests_(runtime, loop_index, std::bind_front(&PerLoopState::resume_call, this)) {}

  [[nodiscard]] bool accepts_token(std::string_view token) const override {
    return listeners_.accepts_token(token);
  }

  void handle_call(GrpcCall& call, Time now) override {
    if (call.get_method() == GrpcMethod::kHealthCheck) return handle_health_check(call);
    const bool is_large = call.size() > kMaxRetainedRequestBytes;
    if (call.parse_request(request_)) decide_call(call, now);
    if (is_large) request_ = pb::Request();
  }

  // A call with `charge_denied` costs is still decided, but gets no reply. Cancelling its check
  // and charging instead could count a cost twice, because the core may have allowed it.
  void cancel_request(RequestId request_id) override {
    if (const auto found = pending_charges_.find(request_id); found != pending_charges_.end()) {
      found->second = true;
    } else {
      pending_requests_.cancel_request(request_id);
    }
  }

 private:
  struct PendingCall {
    RequestId request_id = 0;
    GrpcCall* call = nullptr;  // Null if the call was cancelled.
    std::unique_ptr<CheckPlan> plan;
  };

  void handle_health_check(GrpcCall& call) {
    pb::HealthRequest request;
    if (!call.parse_request(request)) return;
    if (!request.service().empty() && request.service() != kServiceName) {
      call.send_error(GrpcStatus::kNotFound, "the only service is " + std::string(kServiceName));
      return;
    }
    pb::HealthResponse response;
    response.set_status(runtime_.is_ready(pending_requests_.get_reader_index())
                            ? pb::HealthResponse::SERVING
                            : pb::HealthResponse::NOT_SERVING);
    call.send_reply(response);
  }

  void decide_call(GrpcCall& call, Time now) {
    const int count = request_.descriptors_size();
    if (request_.domain().empty() || count == 0 || count > kMaxDescriptors) {
      call.send_error(
          GrpcStatus::kInvalidArgument,
          std::format("a call needs a domain, and 1 to {} descriptors", kMaxDescriptors));
      return;
    }
    if (!update_trie()) {
      call.send_error(GrpcStatus::kUnavailable,
                      runtime::format_check_error(CheckError::kNotReady, {}));
      return;
    }
    if (!plan_) plan_ = std::make_unique<CheckPlan>();
    const CheckPlan::PlanError plan_error = plan_->build(request_, trie_);
    if (now >= next_warning_at_) log_plan_warning(plan_error, now);
    if (plan_error == CheckPlan::PlanError::kConcurrencyBudget) {
      call.send_error(GrpcStatus::kFailedPrecondition, format_concurrency_error(*plan_));
    } else {
      execute_plan(plan_, &call, now);
    }
  }

  // Returns false if the agent is not ready.
  bool update_trie() {
    std::optional<DescriptorTrie::BudgetList> budgets;
    const bool ready =
        runtime_.with_read_lock(pending_requests_.get_reader_index(), [&](const Agent& core) {
          const Catalog& catalog = core.get_catalog();
          if (std::exchange(catalog_version_, catalog.get_version()) != catalog.get_version()) {
            budgets = DescriptorTrie::select_budgets(catalog);
          }
          return core.is_ready();
        });
    if (budgets) trie_.set_budgets(std::move(*budgets));
    return ready;
  }

  // Envoy reports only counts of errors and denials, so their reasons are logged here.
  void log_plan_warning(CheckPlan::PlanError plan_error, Time now) {
    if (plan_error == CheckPlan::PlanError::kConcurrencyBudget) {
      spdlog::warn("failing Envoy's calls: {}", format_concurrency_error(*plan_));
    } else if (plan_error == CheckPlan::PlanError::kTooManyMatches) {
      spdlog::warn("denying Envoy's calls in domain {} that match more than {} budgets",
                   quote_untrusted(request_.domain()), kMaxCheckItems);
    } else if (std::ranges::any_of(request_.descriptors(), &pb::Descriptor::has_limit)) {
      spdlog::warn("a descriptor in domain {} sets 'limit', but only budgets set limits",
                   quote_untrusted(request_.domain()));
    } else {
      return;
    }
    next_warning_at_ = now + kWarningInterval;
  }

  // Moves from `plan` if a check is suspended. `call` is null if it was cancelled.
  void execute_plan(std::unique_ptr<CheckPlan>& plan, GrpcCall* call, Time now) {
    while (const auto check = plan->get_next_check()) {
      const Decision* decision =
          pending_requests_.submit_check(*check, now, [&](RequestId request_id) {
            if (call != nullptr) call->pending_request_id = request_id;
            if (plan->has_charges()) pending_charges_.emplace(request_id, false);
            return PendingCall{request_id, call, std::move(plan)};
          });
      if (decision == nullptr || !apply_decision(*decision, *plan, call)) return;
    }
    finish_call(*plan, call, now);
  }

  void resume_call(PendingCall& pending, const Decision& decision) {
    const auto is_cancelled = pending_charges_.extract(pending.request_id);
    GrpcCall* call = is_cancelled && is_cancelled.mapped() ? nullptr : pending.call;
    runtime_.release_permits(decision);
    if (apply_decision(decision, *pending.plan, call)) execute_plan(pending.plan, call, now());
  }

  // A refund fails only if its bucket is deleted or cannot be created, which leaves nothing to
  // refill.
  void finish_call(CheckPlan& plan, GrpcCall* call, Time now) {
    plan.record_denied_costs([&](const CheckItem& item) { return charge_cost(item, now); });
    for (const CheckPlan::Match& match : plan.get_matches()) {
      if (plan.is_allowed() && match.action == CheckPlan::Action::kRefund)
        runtime_.refund(match.to_check_item(), now);
    }
    if (call == nullptr) return;
    write_response(plan, response_);
    call->send_reply(response_);
  }

  // Returns false if the agent could not record the cost.
  bool charge_cost(const CheckItem& item, Time now) {
    const CheckError error = runtime_.charge(item, {}, now);
    if (error != CheckError::kNone && now >= next_charge_error_at_) {
      next_charge_error_at_ = now + kWarningInterval;
      spdlog::error("cannot record Envoy's hits_addend of {} on budget '{}': {}", item.cost.count(),
                    item.budget, runtime::format_check_error(error, item.budget));
    }
    return error == CheckError::kNone;
  }

  runtime::Runtime& runtime_;
  const runtime::FrontendListeners& listeners_;
  runtime::PendingRequestTable<PendingCall> pending_requests_;
  // The pending checks whose plan has charges, and whether each one's call was cancelled.
  absl::flat_hash_map<RequestId, bool> pending_charges_;
  DescriptorTrie trie_;
  std::optional<std::uint64_t> catalog_version_;  // The version that `trie_` was built from.
  Time next_warning_at_ = Time::min();
  Time next_charge_error_at_ = Time::min();
  pb::Request request_;
  pb::Response response_;
  std::unique_ptr<CheckPlan> plan_;
};

EnvoyFrontend::EnvoyFrontend(runtime::Runtime& runtime,
                             const runtime::FrontendListeners& listeners) {
  for (std::size_t i = 0; i < runtime.get_loop_group().get_loops().size(); ++i) {
    loop_states_.push_back(std::make_unique<PerLoopState>(runtime, listeners, i));
  }
}

EnvoyFrontend::~EnvoyFrontend() = default;

net::ProtocolFactory EnvoyFrontend::make_protocol_factory() {
  return [this](const net::PeerInfo& peer) {
    return std::make_unique<GrpcSession>(*loop_states_[peer.loop_index]);
  };
}

}  // namespace allot::agent::envoy
