#include "agent/core/agent.h"

#include <boost/unordered/unordered_flat_set.hpp>

#include <algorithm>
#include <deque>

#include "agent/core/link/lease_client.h"

namespace allot::agent {
namespace {

// The hashes of the ids of the last kCapacity charges.
class IdempotencyCache {
 public:
  static constexpr std::size_t kCapacity = 100'000;

  // Returns false if `hash` is already present.
  bool insert(std::uint64_t hash) {
    if (!hashes_.insert(hash).second) return false;
    insertion_order_.push_back(hash);
    if (insertion_order_.size() > kCapacity) {
      hashes_.erase(insertion_order_.front());
      insertion_order_.pop_front();
    }
    return true;
  }

 private:
  boost::unordered_flat_set<std::uint64_t> hashes_;
  std::deque<std::uint64_t> insertion_order_;
};

}  // namespace

class Agent::Impl {
 public:
  Impl(const Options& options, DecisionListener& decision_listener, Time now)
      : listener(decision_listener),
        latest_time(now),
        catalog(options.incarnation),
        router(options, catalog, now),
        ledger(options.incarnation, options.persistent_ledger),
        tickets(buckets),
        checks(catalog, buckets, tickets, listener),
        lease_client(catalog, router, buckets, checks, ledger) {}

  AgentContext make_context(Time now) {
    return router.make_context(latest_time = std::max(latest_time, now));
  }

  // Resumes the checks that waited for a link that is now down, or for an acknowledgement.
  void handle_link_changes(Time now) {
    const AgentContext context = make_context(now);
    if (router.is_starting()) return;
    if (std::exchange(last_connected_shards, context.connected_shards) - context.connected_shards)
      checks.resume_disconnected(context);
    if (unresolved_checks.size() == 0) return;
    const Session& catalog_session = router.get_session(kCatalogLink);
    const std::uint64_t acknowledged_sequence = catalog_session.is_up()
                                                    ? catalog_session.get_acknowledged_sequence()
                                                    : std::numeric_limits<std::uint64_t>::max();
    unresolved_checks.resume_ready_checks(
        acknowledged_sequence, context.get_time(),
        [&](const Check& check, RequestId request_id, Time arrived_at) {
          Decision decision;
          if (checks.start_check({check, catalog, buckets}, request_id, arrived_at, context,
                                 decision))
            listener.handle_decision(request_id, decision);
        });
  }

  void wake_wait_queues(const AgentContext& context) {
    tickets.for_each_bucket_to_wake(
        [&](const BucketState& bucket) { checks.wake_queue_head(bucket, context.get_time()); });
  }

  // Runs `change` on the bucket that a charge or a refund names.
  template <class Change>
  CheckError adjust_bucket(const CheckItem& item, Time now, Change change) {
    if (!router.has_catalog()) return CheckError::kNotReady;
    const auto resolved = resolve_item(item, catalog, buckets);
    if (!resolved) return resolved.error();
    const std::shared_ptr<BudgetState>& budget_state = *resolved->budget_state;
    if (get_traits(budget_state->budget->kind).uses_permits) return CheckError::kWrongKind;
    const AgentContext context = make_context(now);
    if (resolved->bucket == nullptr && !has_bucket_capacity(*resolved, context))
      return CheckError::kOverloaded;
    BucketState& bucket =
        resolved->bucket != nullptr ? *resolved->bucket : buckets.add(budget_state, resolved->key);
    const auto guard = buckets.reschedule_on_exit(bucket, context);
    bucket.refresh_limit(
        item.tier.empty() ? bucket.get_last_spend_tier().value_or(0) : resolved->tier, context);
    change(bucket, context);
    return CheckError::kNone;
  }

  DecisionListener& listener;
  Time latest_time;
  Catalog catalog;
  ShardRouter router;
  ShardSet last_connected_shards = ShardSet::make_full();
  Ledger ledger;
  BucketTable buckets{ledger};
  TicketTable tickets;
  CheckProcessor checks;
  LeaseClient lease_client;
  UnresolvedCheckQueue unresolved_checks;
  IdempotencyCache charge_ids;
};

Agent::Agent(const Options& options, DecisionListener& listener, Time now)
    : impl_(std::in_place, options, listener, now) {}

Agent::~Agent() = default;

// The steps are in check/check_pipeline.h. Names are resolved once, for both the fast path and the
// slow path.
bool Agent::check(const Check& check, RequestId request_id, Time now, Decision& decision) {
  Impl& impl = *impl_;
  const AgentContext context = impl.make_context(now);
  const ResolvedCheck resolved(check, impl.catalog, impl.buckets);
  if (try_decide_fast_path(resolved, context, nullptr, &impl.tickets, decision)) return true;
  if (!impl.router.has_catalog()) {
    decision = {.error = CheckError::kNotReady};
    return true;
  }
  if (impl.router.is_starting() &&
      impl.unresolved_checks.add(check, request_id, 0, context.get_time()))
    return false;
  if (!impl.checks.start_check(resolved, request_id, context.get_time(), context, decision))
    return false;
  const bool is_unresolved =
      decision.error == CheckError::kUnknownBudget || decision.error == CheckError::kUnknownTier;
  return !(is_unresolved && impl.router.get_session(kCatalogLink).is_up() &&
           impl.unresolved_checks.add(check, request_id, impl.router.request_catalog_frame(),
                                      context.get_time()));
}

bool Agent::try_check(const Check& check, StripeLocks& locks, Time now, Decision& decision) {
  const Impl& impl = *impl_;
  const AgentContext context = impl.router.make_context(std::max(now, impl.latest_time));
  return try_decide_fast_path({check, impl.catalog, impl.buckets}, context, &locks, nullptr,
                              decision);
}

bool Agent::try_check(const Check& check, Time now, Decision& decision) {
  Impl& impl = *impl_;
  return try_decide_fast_path({check, impl.catalog, impl.buckets}, impl.make_context(now), nullptr,
                              &impl.tickets, decision);
}

BucketHandle Agent::find(const CheckItem& item) const {
  const auto resolved = resolve_item(item, impl_->catalog, impl_->buckets);
  if (!resolved || resolved->bucket == nullptr) return {};
  const BucketState& bucket = *resolved->bucket;
  return {bucket.instance_id, bucket.index, bucket.budget_state->version, resolved->tier,
          get_stripe_index(bucket)};
}

bool Agent::try_spend(const BucketHandle& handle, Tokens cost, Time now, FastPathResult& result) {
  const Impl& impl = *impl_;
  BucketState* bucket = impl.buckets.find_by_index(handle.index);
  return bucket != nullptr && bucket->instance_id == handle.instance_id &&
         !bucket->budget_state->deleted && bucket->budget_state->version == handle.budget_version &&
         bucket->is_limit_current(handle.tier) &&
         try_spend_leased_tokens(*bucket, cost,
                                 impl.router.make_context(std::max(now, impl.latest_time)), result);
}

void Agent::cancel(RequestId request_id, Time now) {
  impl_->unresolved_checks.cancel(request_id);
  impl_->checks.cancel(request_id, impl_->make_context(now));
}

CheckError Agent::settle(Ticket ticket, std::span<const ActualCost> costs, Time now) {
  const AgentContext context = impl_->make_context(now);
  const CheckError error = impl_->tickets.settle(ticket, costs, context);
  impl_->wake_wait_queues(context);
  return error;
}

CheckError Agent::charge(const CheckItem& item, std::string_view id, Time now) {
  return impl_->adjust_bucket(item, now, [&](BucketState& bucket, const AgentContext& context) {
    const std::uint64_t hash =
        hash_bytes(id, hash_bytes(bucket.key, bucket.budget_state->hash_seed));
    if (!id.empty() && !impl_->charge_ids.insert(hash)) return;
    bucket.budget_state->counters.extra_tokens += item.cost.count();
    bucket.add_charge(item.cost, context);
  });
}

CheckError Agent::refund(const CheckItem& item, Time now) {
  return impl_->adjust_bucket(item, now, [&](BucketState& bucket, const AgentContext& context) {
    if (bucket.is_local()) {
      bucket.get_local_limiter(context).refund(item.cost, kUnknownSpendTime);
    } else if (!bucket.get_limit().unlimited) {
      bucket.add_refund({item.cost, kUnknownSpendTime}, context);
    }
  });
}

const std::vector<std::string>& Agent::get_link_urls() const { return impl_->router.get_urls(); }

void Agent::handle_connect(LinkId link, Time now) {
  impl_->router.handle_connect(link, impl_->make_context(now).get_time());
}

void Agent::handle_disconnect(LinkId link, Time now) {
  impl_->router.close(link);
  impl_->handle_link_changes(now);
}

void Agent::handle_frame(LinkId link, const CoordinatorFrame& frame, Time now) {
  impl_->lease_client.handle_frame(link, frame, impl_->make_context(now).get_time());
  impl_->handle_link_changes(now);
}

bool Agent::has_output(LinkId link) const { return impl_->lease_client.has_output(link); }

void Agent::flush(LinkId link, Time now, std::function_ref<void(const AgentFrame&)> send) {
  impl_->lease_client.flush(link, impl_->make_context(now).get_time(), send);
}

std::string_view Agent::get_link_error(LinkId link) const {
  return impl_->router.get_session(link).get_error();
}

bool Agent::needs_flush() const {
  for (LinkId link = 0; link < get_link_urls().size(); ++link) {
    if (has_output(link) || !get_link_error(link).empty()) return true;
  }
  return false;
}

Time Agent::get_deadline() const {
  const Impl& impl = *impl_;
  return std::min({impl.router.get_deadline(), impl.buckets.get_deadline(),
                   impl.checks.get_deadline(), impl.tickets.get_deadline(),
                   impl.unresolved_checks.get_deadline()});
}

void Agent::tick(Time now) {
  Impl& impl = *impl_;
  impl.router.tick(impl.make_context(now).get_time());
  impl.handle_link_changes(now);
  const AgentContext context = impl.make_context(now);
  impl.tickets.tick(context);
  impl.wake_wait_queues(context);
  impl.checks.tick(context);
  impl.buckets.tick(context);
}

void Agent::stop_waiting(Time now) { impl_->checks.stop_waiting(impl_->make_context(now)); }

void Agent::begin_shutdown(Time now) {
  const AgentContext context = impl_->make_context(now);
  impl_->tickets.clear(context);
  impl_->wake_wait_queues(context);
  impl_->lease_client.begin_shutdown(context.get_time());
}

bool Agent::is_shutdown_complete() const { return impl_->lease_client.is_shutdown_complete(); }

Ledger& Agent::get_ledger() { return impl_->ledger; }

bool Agent::is_ready() const { return impl_->router.has_catalog() && !impl_->router.is_starting(); }

bool Agent::is_coordinator_up() const {
  return impl_->router.make_context({}).connected_shards == ShardSet::make_full();
}

bool Agent::has_store_mismatch() const { return impl_->router.has_store_mismatch(); }

StoreBinding Agent::get_store_binding(Time now) const {
  return impl_->router.get_store_binding(now);
}

const Catalog& Agent::get_catalog() const { return impl_->catalog; }

std::uint32_t Agent::get_fleet_size() const { return impl_->router.make_context({}).fleet_size; }

Duration Agent::get_round_trip() const { return impl_->router.make_context({}).round_trip; }
const LatencyHistogram& Agent::get_lease_latencies() const {
  return impl_->lease_client.get_lease_latencies();
}

Agent::Sizes Agent::get_sizes() const {
  return {impl_->buckets.size(), impl_->checks.size() + impl_->unresolved_checks.size(),
          impl_->tickets.size()};
}

}  // namespace allot::agent
