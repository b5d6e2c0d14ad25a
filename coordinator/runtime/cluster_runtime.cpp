#include "coordinator/runtime/cluster_runtime.h"

#include <spdlog/spdlog.h>

#include "common/process/clock.h"

namespace allot::coordinator {

ClusterRuntime::ClusterRuntime(net::Loop& loop, StoreFactory store_factory)
    : CoordinatorRuntime(loop),
      store_factory_(std::move(store_factory)),
      rejoin_timer_(loop, [this] { rejoin_cluster(); }) {
  begin_session(store_factory_(std::nullopt));
}

void ClusterRuntime::begin_session(std::shared_ptr<ClusterStore> store) {
  const CatalogLogIndex log_index = create_core(store, Role::kMember);
  driver_.emplace(loop_, MemberDriver::Workers{store_thread_, reader_thread_, renewer_thread_},
                  std::move(store), *core_, log_index, [this] { return schedule_iteration(); });
  last_error_.clear();
}

void ClusterRuntime::end_session(const std::string& reason) {
  spdlog::log(stopping_ ? spdlog::level::info : spdlog::level::warn, "leaving the cluster: {}",
              reason);
  // A stopping member without shards keeps publishing the catalog until it exits.
  if (!stopping_ || core_->get_shards())
    core_->set_ownership_deadline(get_store_time(), get_store_time());
  core_->tick(get_store_time());
  flush_frames();
  if (proposed_request_) complete_request({WriteResult::Kind::kUnknown, reason});
  last_error_ = reason;
  last_cluster_state_ = driver_->get_member().get_cluster_state();
  last_renewal_time_ = driver_->get_last_renewal_time();
  // If this fails, the session expires after kMemberSessionTtl.
  store_thread_.post([this, &loop = loop_, store = driver_->get_store()] {
    capture_error([&] { store->end_session(); });
    loop.post([this] { rejoin_cluster(); });
  });
  driver_.reset();
}

void ClusterRuntime::rejoin_cluster() {
  if (stopping_) {
    if (drain_callback_) std::exchange(drain_callback_, nullptr)();
    return;
  }
  const StoreBinding binding{.store_id = get_identity().id,
                             .has_budgets = !core_->get_catalog().get_budgets().empty(),
                             .contact_age = allot::now() - last_renewal_time_};
  store_thread_.post([this, &loop = loop_, store_factory = store_factory_, binding]() mutable {
    std::shared_ptr<ClusterStore> opened;
    auto result = capture_error([&] { opened = store_factory(binding); });
    loop.post([this, store = std::move(opened), error = std::move(result)] {
      if (error) {
        if (std::exchange(last_error_, *error) != *error) spdlog::error("{}; trying again", *error);
        return rejoin_timer_.set_deadline(allot::now() + kSessionRenewalInterval);
      }
      begin_session(store);
      if (stopping_) end_session("it is stopping");
    });
  });
}

void ClusterRuntime::seed_catalog(std::unique_ptr<CatalogRequest> request) {
  seed_request_ = request.get();
  submit_request(std::move(request));
}

std::string_view ClusterRuntime::get_not_ready_reason() const {
  if (!is_connected()) return "the coordinator is disconnected from etcd";
  if (driver_->get_member().has_duplicate_url())
    return "another coordinator, or this one's previous process, has the same --advertise URL in "
           "etcd";
  if (!driver_->get_member().is_ready() || seed_request_ != nullptr)
    return "the coordinator is joining its cluster";
  return "";
}

// The cluster state also includes adoptions made through other coordinators.
const StoreIdentity& ClusterRuntime::get_identity() const {
  const StoreIdentity& opened = CoordinatorRuntime::get_identity();
  return driver_ && driver_->get_member().get_cluster_state().identity.id == opened.id
             ? driver_->get_member().get_cluster_state().identity
             : opened;
}

std::optional<CoordinatorRuntime::Membership> ClusterRuntime::get_membership() const {
  if (!driver_) return Membership{last_cluster_state_, 0, false};
  return Membership{driver_->get_member().get_cluster_state(),
                    driver_->get_store()->get_session_id(),
                    is_connected() && driver_->get_member().has_joined()};
}

void ClusterRuntime::drain_leases(net::Task done) {
  stopping_ = true;
  drain_callback_ = std::move(done);
  leave_deadline_ = allot::now() + kClusterLeaveTimeout;
  schedule_iteration();
}

void ClusterRuntime::finish_shutdown() {
  stopped_ = true;
  loop_.stop();
}

void ClusterRuntime::run_before_flush() {
  if (!driver_) return;
  Member& member = driver_->get_member();
  // A catalog update in flight gets kReportInterval to complete first.
  if (stopping_ && (!proposed_request_ || allot::now() >= proposed_at_ + kReportInterval))
    member.begin_shutdown();
  driver_->start_next_job(get_store_time());
  if (stopping_ || !is_connected() || !member.can_propose()) return;
  if (auto operations = plan_next_request()) {
    member.propose_update(std::move(*operations), get_store_time());
    proposed_at_ = allot::now();
    driver_->start_next_job(get_store_time());
  }
  const auto is_seed = [this](const QueuedRequest& queued) {
    return queued.request.get() == seed_request_;
  };
  if (!(proposed_request_ && is_seed(*proposed_request_))) seed_request_ = nullptr;
}

Time ClusterRuntime::run_after_flush() {
  // The request completes after the flush, so agents receive the update before the client's reply.
  if (const auto result = driver_ ? driver_->get_member().take_update_result() : std::nullopt)
    complete_request(*result);
  if (driver_ && driver_->is_session_expired()) end_session("etcd has ended its session");
  if (driver_ && driver_->get_member().is_finished())
    end_session(stopping_ ? "its shards are handed over"
                          : "etcd did not confirm that shards had moved");
  if (driver_ && stopping_ && (!is_connected() || allot::now() >= leave_deadline_))
    end_session("it is stopping, and cannot hand over its shards");
  if (driver_) commit_next_batch();
  log_state_changes();
  expire_requests();
  const bool needs_polling = stopping_ || proposed_request_ || !queued_requests_.empty();
  const Time next_poll_at = needs_polling ? get_store_time() + kReportInterval / 4 : kNever;
  // Between sessions, the core only serves reads.
  return driver_
             ? std::min({next_poll_at, core_->get_deadline(), driver_->get_member().get_deadline()})
             : next_poll_at;
}

void ClusterRuntime::complete_request(const WriteResult& result) {
  schedule_iteration();
  QueuedRequest queued = std::exchange(proposed_request_, std::nullopt).value();
  const bool is_seed = queued.request.get() == seed_request_;
  if (result.kind == WriteResult::Kind::kCommitted) {
    if (is_seed) seed_request_ = nullptr;
    queued.request->handle_commit(core_->get_catalog());
  } else if (result.kind == WriteResult::Kind::kConflict || is_seed) {
    queued_requests_.push_front(std::move(queued));
  } else {
    queued.request->handle_failure(
        {result.error_message, result.kind == WriteResult::Kind::kUnknown});
  }
}

// Fails the requests queued up to `max_queued_at`. The seed request has no client, and no timeout.
void ClusterRuntime::fail_requests(Time max_queued_at, const std::string& reason) {
  std::erase_if(queued_requests_, [&](const QueuedRequest& queued) {
    const bool fails = queued.request.get() != seed_request_ && queued.queued_at <= max_queued_at;
    if (fails) queued.request->handle_failure({reason});
    return fails;
  });
}

void ClusterRuntime::expire_requests() {
  if (!proposed_request_ && queued_requests_.empty()) return;
  const std::string& store_error = driver_ ? driver_->get_renewal_error() : last_error_;
  const bool is_store_unreachable = !is_connected() && !store_error.empty();
  const std::string reason =
      is_store_unreachable
          ? store_error
          : "a coordinator is down or slow, and every coordinator must prepare the update";
  const Time max_queued_at = is_store_unreachable ? kNever : allot::now() - kCatalogRequestTimeout;
  if (proposed_request_ && proposed_request_->request.get() != seed_request_ &&
      (is_store_unreachable || proposed_at_ + kCatalogRequestTimeout <= allot::now())) {
    driver_->get_member().abandon_update();
    complete_request({WriteResult::Kind::kUnknown, reason});
  }
  stopping_ ? fail_requests(kNever, "the coordinator is stopping")
            : fail_requests(max_queued_at, reason);
}

void ClusterRuntime::log_state_changes() {
  if (std::exchange(was_connected_, is_connected()) != is_connected() && !stopping_) {
    is_connected() ? spdlog::info("connected to etcd")
                   : spdlog::error("disconnected from etcd; granting nothing until it responds");
  }
  const bool has_duplicate_url = driver_ && driver_->get_member().has_duplicate_url();
  duplicate_url_since_ = has_duplicate_url ? std::min(duplicate_url_since_, allot::now()) : kNever;
  logged_duplicate_url_ &= has_duplicate_url;
  // This process's previous session may remain live for kMemberSessionTtl.
  if (duplicate_url_since_ < allot::now() - 2 * kMemberSessionTtl &&
      !std::exchange(logged_duplicate_url_, true))
    spdlog::error(
        "another coordinator has the same --advertise URL; taking no shards while it is live");
  const int shard_count = driver_ ? core_->get_shards().size() : 0;
  if ((!driver_ || driver_->get_member().is_migration_idle()) &&
      std::exchange(logged_shard_count_, shard_count) != shard_count)
    spdlog::info("serving {} of the {} shards", shard_count, kShardCount);
}

}  // namespace allot::coordinator
