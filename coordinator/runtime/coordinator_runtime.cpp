#include "coordinator/runtime/coordinator_runtime.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/process/clock.h"
#include "common/process/random.h"
#include "coordinator/store/identity.h"
#include "coordinator/store/store.h"

namespace allot::coordinator {

bool RejectedAgentTable::record_rejection(const Hello& hello, Time now) {
  if (now >= next_sweep_at_) {
    std::erase_if(rows_, [&](const auto& item) { return item.second.is_expired(now); });
    next_sweep_at_ = now + std::chrono::seconds(1);
  }
  if (rows_.size() >= kMaxRejectedAgents && !rows_.contains(hello.incarnation)) return false;
  return rows_.insert_or_assign(hello.incarnation, Row{hello.name, hello.version, now}).second;
}

std::vector<AgentStatus> RejectedAgentTable::list_agents(Time now) const {
  std::vector<AgentStatus> agents;
  for (const auto& [incarnation, row] : rows_) {
    if (!row.is_expired(now))
      agents.push_back({incarnation, row.name, row.version, false, now - row.rejected_at});
  }
  std::ranges::stable_sort(agents, {}, &AgentStatus::name);
  return agents;
}

CoordinatorRuntime::CoordinatorRuntime(net::Loop& loop)
    : loop_(loop), timer_(loop, [this] { core_->tick(schedule_iteration()); }) {}

std::optional<std::string> CoordinatorRuntime::capture_error(std::function_ref<void()> action) {
  try {
    action();
    return std::nullopt;
  } catch (const std::exception& error) {
    return error.what();
  }
}

CatalogLogIndex CoordinatorRuntime::create_core(std::shared_ptr<Store> store, Role role) {
  role_ = role;
  clock_offset_ = store->get_clock_offset();
  const Snapshot snapshot = store->take_snapshot();
  identity_ = snapshot.identity;
  core_ = std::make_unique<Coordinator>(snapshot, get_secure_random() | 1U, read_clocks(), role);
  store_context_ = std::make_shared<StoreContext>(std::move(store));
  commit_in_flight_ = false;
  schedule_iteration();
  return snapshot.log_index;
}

Time CoordinatorRuntime::get_store_time() const { return allot::now() + clock_offset_; }

ClockReading CoordinatorRuntime::read_clocks() const {
  const Time time = get_store_time();
  return {time, get_wall_time().time_since_epoch() - time.time_since_epoch()};
}

Time CoordinatorRuntime::schedule_iteration() {
  if (!std::exchange(iteration_scheduled_, true)) {
    core_->set_wall_clock(read_clocks());
    loop_.post([this] { run_iteration(); });
  }
  return get_store_time();
}

CoordinatorRuntime::Admission CoordinatorRuntime::admit_agent(const Hello& hello) {
  const StoreIdentity& identity = get_identity();
  const bool has_budgets = !core_->get_catalog().get_budgets().empty();
  if (!may_replace_catalog(identity, has_budgets, hello.store, get_wall_time())) {
    return rejected_agents_.record_rejection(hello, allot::now()) ? Admission::kRejected
                                                                  : Admission::kRejectedAgain;
  }
  rejected_agents_.erase(hello.incarnation);
  const bool changes_store = hello.store.store_id != 0 && hello.store.store_id != identity.id;
  return changes_store && !hello.may_change_store ? Admission::kDeferred : Admission::kAccepted;
}

std::vector<AgentStatus> CoordinatorRuntime::list_rejected_agents() const {
  return rejected_agents_.list_agents(allot::now());
}

void CoordinatorRuntime::adopt_agents(
    std::move_only_function<void(const std::optional<std::string>&)> done) {
  adoption_in_flight_ = true;
  StoreIdentity identity = get_identity();
  identity.adopted_at = get_wall_time();
  store_thread_.post([this, &loop = loop_, store = store_context_->store, identity,
                      callback = std::move(done)]() mutable {
    auto result = capture_error([&] { store->write_identity(identity); });
    loop.post([this, identity, error = std::move(result), notify = std::move(callback)]() mutable {
      adoption_in_flight_ = false;
      if (!error && identity.id == identity_.id) {
        identity_ = identity;
        spdlog::info("store {:016x} adopts the agents that have lost their own store", identity.id);
      }
      schedule_iteration();
      notify(error);
    });
  });
}

void CoordinatorRuntime::handle_frame(LinkId link, const AgentFrame& frame) {
  if (!stopped_) core_->handle_frame(link, frame, schedule_iteration());
}

void CoordinatorRuntime::handle_disconnect(LinkId link) {
  if (stopped_) return;
  schedule_iteration();
  core_->handle_disconnect(link);
}

void CoordinatorRuntime::submit_request(std::unique_ptr<CatalogRequest> request) {
  queued_requests_.push_back({std::move(request), allot::now()});
  schedule_iteration();
}

void CoordinatorRuntime::read_backup(std::optional<BackupManager::Cursor> cursor,
                                     std::move_only_function<void(const BackupResult&)> done) {
  ++backup_read_count_;
  get_backup_thread().post([this, &loop = loop_, context = store_context_, cursor,
                            callback = std::move(done)]() mutable {
    BackupResult result;
    result.error = capture_error([&] {
      result.chunk = context->backup_manager.read_chunk(
          cursor, allot::now() + context->store->get_clock_offset());
    });
    loop.post([this, backup_result = std::move(result), notify = std::move(callback)]() mutable {
      --backup_read_count_;
      schedule_iteration();
      notify(backup_result);
    });
  });
}

Usage CoordinatorRuntime::get_usage(const BudgetState& budget, std::string_view key,
                                    std::optional<std::string_view> tier) {
  return core_->get_usage(budget, key, tier, schedule_iteration());
}

std::vector<Usage> CoordinatorRuntime::get_top_keys(const BudgetState& budget) {
  return core_->get_top_usage(budget, schedule_iteration());
}

void CoordinatorRuntime::run_iteration() {
  iteration_scheduled_ = false;
  if (stopped_) return;
  run_before_flush();
  flush_frames();
  log_dropped_spending();
  const Time deadline = run_after_flush();
  if (auto garbage = core_->take_garbage())
    get_backup_thread().post([freed = std::move(garbage)] {});
  timer_.set_deadline(deadline == kNever ? kNever : std::max(deadline, Time()) - clock_offset_);
}

void CoordinatorRuntime::log_dropped_spending() {
  constexpr Duration kLogInterval = std::chrono::seconds(10);
  if (dropped_logged_at_ && allot::now() < *dropped_logged_at_ + kLogInterval) return;
  const DroppedSpending dropped = core_->take_dropped_spending();
  if (dropped.tokens == 0) return;
  dropped_logged_at_ = allot::now();
  spdlog::error(
      "dropped charges of {:.0f} tokens on new keys, the last in budget {}, which has twice its "
      "max_keys; raise max_keys",
      dropped.tokens, dropped.budget);
}

std::optional<std::vector<CatalogOperation>> CoordinatorRuntime::plan_next_request() {
  while (!proposed_request_ && !queued_requests_.empty()) {
    if (!queued_requests_.front().request->prepare_step(core_->get_catalog(),
                                                        core_->get_catalog_version())) {
      schedule_iteration();
      break;
    }
    QueuedRequest next = std::move(queued_requests_.front());
    queued_requests_.pop_front();
    std::vector<CatalogOperation> operations = next.request->plan_operations(core_->get_catalog());
    if (operations.empty()) continue;
    proposed_request_ = std::move(next);
    return operations;
  }
  return std::nullopt;
}

void CoordinatorRuntime::commit_next_batch() {
  std::optional<WriteBatch> next = core_->take_write_batch(get_store_time());
  if (!next) return;
  commit_in_flight_ = true;
  // A cluster's backups are read from the store alone, since other coordinators write to it too.
  store_thread_.post([this, &loop = loop_, context = store_context_,
                      is_standalone = role_ == Role::kStandalone, batch = std::move(*next)] {
    const Time started_at = allot::now();
    auto result = capture_error([&] { context->store->commit(batch); });
    if (!result && is_standalone)
      context->backup_manager.record_commit(batch,
                                            allot::now() + context->store->get_clock_offset());
    loop.post([this, weak_context = std::weak_ptr(context), error = std::move(result),
               latency = allot::now() - started_at] {
      if (weak_context.lock() != store_context_) return;
      commit_in_flight_ = false;
      record_commit_result(error, latency);
      handle_commit_result(core_->complete_commit(!error, schedule_iteration()), error);
    });
  });
}

void CoordinatorRuntime::record_commit_result(const std::optional<std::string>& error,
                                              Duration latency) {
  ++(error ? store_counters_.failure_count : store_counters_.commit_count);
  store_counters_.commit_latency.record(latency);
  if (error && !core_->is_store_failing()) {
    spdlog::error("{}; catalog updates and write-ahead grants are blocked until a commit succeeds",
                  *error);
  }
  if (!error && core_->is_store_failing()) spdlog::info("the store works again");
}

}  // namespace allot::coordinator
