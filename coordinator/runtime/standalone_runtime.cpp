#include "coordinator/runtime/standalone_runtime.h"

#include <spdlog/spdlog.h>

namespace allot::coordinator {

StandaloneRuntime::StandaloneRuntime(net::Loop& loop, std::unique_ptr<Store> store)
    : CoordinatorRuntime(loop) {
  create_core(std::move(store), Role::kStandalone);
  store_context_->store->read_buckets([this](const BucketId& bucket, const BucketRecord& record) {
    core_->restore_bucket(bucket, record);
  });
}

void StandaloneRuntime::seed_catalog(std::unique_ptr<CatalogRequest> request) {
  std::vector<CatalogOperation> operations = request->plan_operations(core_->get_catalog());
  if (operations.empty()) return;
  core_->propose_update(std::move(operations), schedule_iteration());
  do {
    core_->tick(get_store_time());
    commit_synchronously();
  } while (core_->is_preparing() || core_->is_applying());
  request->handle_commit(core_->get_catalog());
}

std::string_view StandaloneRuntime::get_not_ready_reason() const {
  return core_->is_serving() ? ""
                             : "the coordinator is waiting for the leases of its previous process";
}

void StandaloneRuntime::drain_leases(net::Task done) {
  stopping_ = true;
  drain_callback_ = std::move(done);
  drain_deadline_ = get_store_time() + kLeaseDrainTimeout;
  core_->drain_shards(ShardSet::make_full(), schedule_iteration());
}

void StandaloneRuntime::finish_shutdown() {
  finishing_ = true;
  schedule_iteration();
}

void StandaloneRuntime::run_before_flush() {
  if (auto operations = plan_next_request())
    core_->propose_update(std::move(*operations), get_store_time());
}

Time StandaloneRuntime::run_after_flush() {
  // The request completes after the flush, so agents receive the update before the client's reply.
  if (update_committed_ && !core_->is_applying()) {
    update_committed_ = false;
    std::exchange(proposed_request_, std::nullopt)
        .value()
        .request->handle_commit(core_->get_catalog());
    schedule_iteration();
  }
  if (finishing_ && !proposed_request_ && queued_requests_.empty() && !commit_in_flight_ &&
      get_backup_read_count() == 0 && !is_adoption_in_flight()) {
    commit_final_state();
    return kNever;
  }
  commit_next_batch();
  log_serving_change();
  if (drain_callback_ &&
      (core_->is_drained(ShardSet::make_full()) || get_store_time() >= drain_deadline_)) {
    drain_deadline_ = kNever;
    loop_.post(std::exchange(drain_callback_, nullptr));
  }
  return std::min(core_->get_deadline(), drain_deadline_);
}

void StandaloneRuntime::handle_commit_result(bool has_update,
                                             const std::optional<std::string>& error) {
  if (has_update && error)
    std::exchange(proposed_request_, std::nullopt).value().request->handle_failure({*error});
  update_committed_ |= has_update && !error;
}

void StandaloneRuntime::log_serving_change() {
  if (std::exchange(was_serving_, core_->is_serving()) == core_->is_serving()) return;
  spdlog::info(core_->is_serving()
                   ? "the takeover is complete"
                   : "the previous process did not stop cleanly; taking over its leases");
}

void StandaloneRuntime::commit_synchronously() {
  while (const std::optional<WriteBatch> batch = core_->take_write_batch(get_store_time())) {
    store_context_->store->commit(*batch);
    core_->complete_commit(true, get_store_time());
  }
}

// Blocking is harmless here: the store thread is idle, and the loop has no other work.
void StandaloneRuntime::commit_final_state() {
  stopped_ = true;
  loop_.stop();
  core_->stop(get_store_time());
  commit_synchronously();
  if (core_->is_store_failing()) throw StoreError("stopped while the store was failing");
}

}  // namespace allot::coordinator
