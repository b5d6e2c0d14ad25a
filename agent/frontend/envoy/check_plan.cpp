#include "agent/frontend/envoy/check_plan.h"

#include <algorithm>
#include <limits>

#include "agent/frontend/shared/rate_limit_headers.h"

namespace allot::agent::envoy {
namespace {

// A request's hits_addend of 0 means 1, because it cannot be distinguished from an absent field.
std::uint64_t get_hit_count(const pb::Descriptor& descriptor, const pb::Request& request) {
  return descriptor.has_hits_addend() ? descriptor.hits_addend().value()
                                      : std::max(request.hits_addend(), 1U);
}

// Updates `item` for a charge of `cost` that follows its check.
void apply_charge(Tokens cost, Kind kind, ItemDecision& item) {
  if (item.limit == kMaxTokens && item.remaining == kMaxTokens) return;  // Unlimited.
  item.remaining = std::max(Tokens(), item.remaining - cost);
  if (kind != Kind::kTokenBucket) return;
  const Limit limit{.tokens = item.limit, .period = item.period};
  const Duration delay = limit.compute_refill_time(kFullRate, limit.to_scaled(cost));
  const auto add_delay = [&](Duration& duration) {
    duration = delay >= kForever - duration ? kForever : duration + delay;
  };
  add_delay(item.time_until_full);
  if (item.reason == DenyReason::kExhausted) add_delay(item.retry_after);
}

using std::chrono::days;

struct RateUnit {
  pb::Unit code;
  Duration duration;
};
constexpr Duration kEnvoyMonth = days(30);
constexpr std::array<RateUnit, 7> kRateUnits{{{pb::SECOND, std::chrono::seconds(1)},
                                              {pb::MINUTE, std::chrono::minutes(1)},
                                              {pb::HOUR, std::chrono::hours(1)},
                                              {pb::DAY, days(1)},
                                              {pb::WEEK, days(7)},
                                              {pb::MONTH, kEnvoyMonth},
                                              {pb::YEAR, days(365)}}};

std::uint32_t clamp_to_uint32(__int128 count) {
  return static_cast<std::uint32_t>(
      std::min<__int128>(count, std::numeric_limits<std::uint32_t>::max()));
}

// Envoy has only fixed units, so 100 per 10 s is 600 per MINUTE. A calendar month is one MONTH.
void write_rate(const ItemDecision& item, pb::Rate& rate) {
  const Duration period = item.month_zone ? kEnvoyMonth : item.period;
  const RateUnit& unit =
      *std::find_if(kRateUnits.begin(), kRateUnits.end() - 1,
                    [&](const RateUnit& candidate) { return candidate.duration >= period; });
  rate.set_requests_per_unit(
      clamp_to_uint32(__int128{item.limit.count()} * unit.duration.count() / period.count()));
  rate.set_unit(unit.code);
  rate.mutable_name()->assign(item.budget);
}

void write_status(const ItemDecision& item, pb::DescriptorStatus& status) {
  status.set_code(item.denies_check() ? pb::OVER_LIMIT : pb::OK);
  write_rate(item, *status.mutable_current_limit());
  status.set_limit_remaining(clamp_to_uint32(item.remaining.count()));
  if (const auto seconds = api::get_reset_seconds(item)) {
    status.mutable_duration_until_reset()->set_seconds(*seconds);
  }
}

void update_primary_item(const ItemDecision& item, const ItemDecision*& best_item) {
  if (best_item == nullptr || has_reply_priority(item, *best_item)) best_item = &item;
}

// `primary` is null only if no match has a decision.
void write_statuses(const CheckPlan& plan, const ItemDecision* primary, pb::Response& response) {
  const bool is_denied_without_check = !plan.is_allowed() && plan.get_matches().empty();
  auto match = plan.get_matches().begin();
  for (int i = 0; i < plan.get_descriptor_count(); ++i) {
    const ItemDecision* best_item = nullptr;
    for (; match != plan.get_matches().end() && match->descriptor_index == i; ++match) {
      if (match->decision && match->decision->has_counts)
        update_primary_item(*match->decision, best_item);
    }
    pb::DescriptorStatus& status = *response.add_statuses();
    status.set_code(is_denied_without_check ? pb::OVER_LIMIT : pb::OK);
    if (best_item != nullptr && api::is_reported(*best_item, *primary))
      write_status(*best_item, status);
  }
}

void add_header(std::string_view name, std::string_view value, pb::Response& response) {
  pb::Pair& header = *response.add_response_headers_to_add();
  header.mutable_key()->assign(name);
  header.mutable_value()->assign(value);
}

void write_headers(const CheckPlan& plan, const ItemDecision& primary, pb::Response& response) {
  api::RateLimitHeaders limit_headers;
  for (const CheckPlan::Match& match : plan.get_matches()) {
    if (match.decision && api::is_reported(*match.decision, primary))
      limit_headers.add_item(*match.decision);
  }
  add_header("ratelimit-policy", limit_headers.get_policy(), response);
  add_header("ratelimit", limit_headers.get_state(), response);
  if (primary.denies_check()) {
    add_header("retry-after", std::to_string(api::get_retry_seconds(primary)), response);
  }
}

}  // namespace

CheckPlan::PlanError CheckPlan::build(const pb::Request& request, const DescriptorTrie& trie) {
  match_count_ = 0;
  descriptor_count_ = request.descriptors_size();
  stage_ = Action::kPeek;
  allowed_ = true;
  for (int i = 0; i < descriptor_count_; ++i) {
    for (const Budget* budget : trie.find(request.domain(), request.descriptors(i))) {
      if (match_count_ == kMaxCheckItems) {
        match_count_ = 0;
        allowed_ = false;
        return PlanError::kTooManyMatches;
      }
      add_match(request, i, *budget);
      if (budget->kind == Kind::kConcurrency) return PlanError::kConcurrencyBudget;
    }
  }
  return PlanError::kNone;
}

void CheckPlan::add_match(const pb::Request& request, int descriptor_index, const Budget& budget) {
  const pb::Descriptor& descriptor = request.descriptors(descriptor_index);
  const std::uint64_t hits = get_hit_count(descriptor, request);
  Match& match = matches_[match_count_++];
  match.descriptor_index = descriptor_index;
  match.action = descriptor.is_negative_hits() ? Action::kRefund : Action::kSpend;
  if (hits == 0) match.action = Action::kPeek;
  match.charge_denied =
      descriptor.has_hits_addend() && budget.envoy->charge_denied && match.action == Action::kSpend;
  match.budget = budget.name;
  match.kind = budget.kind;
  match.key.clear();
  if (budget.per_key) write_bucket_key(budget, descriptor, match.key);
  match.cost =
      Tokens(static_cast<std::int64_t>(std::clamp<std::uint64_t>(hits, 1, kMaxTokens.count())));
  match.decision.reset();
}

// After a denial, the remaining matches are only peeked, to give each descriptor a status.
std::optional<Check> CheckPlan::get_next_check() {
  for (; stage_ != Action::kRefund; advance_stage()) {
    items_.clear();
    for (const Match& match : get_matches()) {
      if (match.action == stage_) items_.push_back(match.to_check_item());
    }
    if (items_.empty()) continue;
    return Check{.items = items_, .peek = stage_ == Action::kPeek || !allowed_};
  }
  return std::nullopt;
}

void CheckPlan::record_decision(const Decision& decision) {
  auto item = decision.items.begin();
  for (Match& match : get_mutable_matches()) {
    if (match.action != stage_) continue;
    match.decision.emplace(*item++).budget = match.budget;
  }
  allowed_ &= decision.allowed;
  advance_stage();
}

bool CheckPlan::skip_budget(std::string_view budget) {
  bool found = false;
  for (Match& match : get_mutable_matches()) {
    if (match.budget != budget || match.action == Action::kSkip) continue;
    match.action = Action::kSkip;
    match.charge_denied = false;
    found = true;
  }
  return found;
}

bool CheckPlan::has_charges() const {
  return std::ranges::any_of(get_matches(), &Match::charge_denied);
}

void CheckPlan::record_denied_costs(std::function_ref<bool(const CheckItem&)> charge) {
  for (const Match& match : get_matches()) {
    if (!match.charge_denied) continue;
    // In an allowed call, only a shadow budget that would have denied it has spent nothing.
    const bool is_spent = allowed_ && match.decision->reason == DenyReason::kNone;
    if (is_spent || !charge(match.to_check_item())) continue;
    for (Match& other : get_mutable_matches()) {
      if (other.decision && other.budget == match.budget && other.key == match.key) {
        apply_charge(match.cost, other.kind, *other.decision);
      }
    }
  }
}

void CheckPlan::advance_stage() {
  stage_ = stage_ == Action::kPeek ? Action::kSpend : Action::kRefund;
}

void write_response(const CheckPlan& plan, pb::Response& response) {
  response.Clear();
  response.set_overall_code(plan.is_allowed() ? pb::OK : pb::OVER_LIMIT);
  const ItemDecision* primary = nullptr;
  for (const CheckPlan::Match& match : plan.get_matches()) {
    if (match.decision) update_primary_item(*match.decision, primary);
  }
  write_statuses(plan, primary, response);
  if (primary != nullptr) write_headers(plan, *primary, response);
}

}  // namespace allot::agent::envoy
