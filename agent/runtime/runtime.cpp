#include "agent/runtime/runtime.h"

#include <absl/cleanup/cleanup.h>

#include <atomic>

#include "common/process/clock.h"
#include "common/process/log.h"
#include "common/process/program.h"
#include "common/process/random.h"

namespace allot::agent::runtime {
namespace {

constexpr std::size_t kExternalReaderCount = 8;
constexpr ReaderIndex kFirstLoopReader{0};

std::size_t get_reader_count(const Options& options) {
  if (options.has_external_threads) return options.thread_count + kExternalReaderCount;
  return options.thread_count == 1 ? 0 : options.thread_count;
}

agent::Options make_core_options(Options& options, Incarnation incarnation,
                                 const CatalogCache* cache) {
  agent::Options core{.incarnation = incarnation,
                      .name = options.name,
                      .version = std::string(get_release_version()),
                      .wall_time = std::chrono::floor<Duration>(std::chrono::system_clock::now()),
                      .persistent_ledger = cache != nullptr || options.has_external_ledger_saver};
  auto snapshot = cache != nullptr ? cache->load_snapshot() : std::nullopt;
  if (snapshot) core.store = cache->load_store_binding(*snapshot);
  if (!snapshot) snapshot = std::move(options.bootstrap_catalog);
  if (snapshot) {
    core.catalog = std::move(snapshot->catalog);
    core.fleet_size = snapshot->fleet_size;
  }
  return core;
}

// Points the budget names in `decision` at those of `check`, because the core's copies are valid
// only under the lock.
void rebind_budget_names(const Check& check, Decision& decision) {
  if (decision.error != CheckError::kNone) {
    const auto item =
        std::ranges::find(check.items, decision.failed_budget_name, &CheckItem::budget);
    decision.failed_budget_name = item == check.items.end() ? std::string_view() : item->budget;
    return;
  }
  for (std::size_t index = 0; index < decision.items.size(); ++index) {
    decision.items[index].budget = check.items[index].budget;
  }
}

}  // namespace

Runtime::Runtime(Options options)
    : loop_group_(options.thread_count),
      lock_(get_reader_count(options)),
      incarnation_(get_secure_random() | 1),
      catalog_cache_(options.data_directory.empty()
                         ? nullptr
                         : std::make_unique<CatalogCache>(loop_group_.get_first_loop(),
                                                          options.data_directory,
                                                          [this] { save_snapshot(); })),
      core_(make_core_options(options, incarnation_, catalog_cache_.get()), mailboxes_, now()),
      link_clients_(loop_group_.get_first_loop(), options.link, *this),
      tick_timer_(loop_group_.get_first_loop(),
                  [this] {
                    call_and_flush([this](Time time) {
                      tick_deadline_ = kNever;
                      core_.tick(time);
                    });
                  }),
      shutdown_timer_(loop_group_.get_first_loop(), [this] { loop_group_.stop(); }) {
  if (catalog_cache_) {
    ledger_saver_ =
        std::make_unique<LedgerSaver>(loop_group_.get_first_loop(), options.data_directory,
                                      incarnation_, [this](std::function_ref<void(Ledger&)> use) {
                                        with_core([&](Agent& core) { use(core.get_ledger()); });
                                      });
  }
  schedule_flush();
}

Runtime::~Runtime() {
  Ledger& ledger = core_.get_ledger();
  const std::optional<std::string> error_message =
      ledger_saver_ ? ledger_saver_->save_final(ledger) : "the agent has no --data to keep them in";
  const LedgerTotals totals = ledger.get_totals();
  if (totals.adjustment_count == 0) return;
  get_logger().log(error_message ? spdlog::level::err : spdlog::level::info,
                   "no coordinator has confirmed {:.0f} spent and {:.0f} refunded tokens; {}",
                   totals.spent_tokens, totals.refunded_tokens,
                   error_message
                       ? "they are lost, because " + *error_message
                       : "they are saved, and the next agent with this --data reports them");
}

// Threads are numbered in order of first use, so the first kExternalReaderCount share no lock.
ReaderIndex Runtime::get_external_reader_index() const {
  static std::atomic<std::size_t> thread_count = 0;
  thread_local const std::size_t thread_index = thread_count++;
  return ReaderIndex{loop_group_.get_loops().size() + (thread_index % kExternalReaderCount)};
}

template <class Call>
auto Runtime::with_write_lock(Call call) {
  const std::scoped_lock write_lock(lock_);
  const absl::Cleanup flush_on_exit = [this] { schedule_flush(); };
  return call();
}

// Flushing once for each loop iteration batches many connections' lease requests into one frame.
void Runtime::schedule_flush() {
  if (flush_scheduled_) return;
  if (!core_.needs_flush() && core_.get_deadline() >= tick_deadline_) return;
  flush_scheduled_ = true;
  loop_group_.get_first_loop().post(
      [this] { call_and_flush([this](Time) { flush_scheduled_ = false; }); });
}

bool Runtime::check(ReaderIndex reader, const Check& check, RequestId request_id, Time now,
                    Decision& decision) {
  return (lock_.has_reader_locks() && try_check(reader, check, now, decision)) ||
         check_or_suspend(check, request_id, now, decision);
}

bool Runtime::try_check(ReaderIndex reader, const Check& check, Time now, Decision& decision) {
  if (check.reserve) return false;
  const auto read_lock = lock_.acquire_read_lock(static_cast<std::size_t>(reader));
  if (phase_ == Phase::kShuttingDown || !core_.try_check(check, stripes_, now, decision))
    return false;
  rebind_budget_names(check, decision);
  return true;
}

bool Runtime::try_check_exclusive(const Check& check, Time now, Decision& decision) {
  return with_write_lock([&] {
    if (phase_ == Phase::kShuttingDown || !core_.try_check(check, now, decision)) return false;
    rebind_budget_names(check, decision);
    return true;
  });
}

void Runtime::refresh_handle(const CheckItem& item, SharedBucketHandle& shared) {
  const auto is_current = [&](const Agent& core) { return core.find(item) == shared.handle; };
  if (with_read_lock(get_external_reader_index(), is_current)) return;
  const std::scoped_lock write_lock(lock_);
  shared.handle = core_.find(item);
  SpinLock& stripe = stripes_[shared.handle.stripe];
  lock_.add_reader_lock(stripe);
  shared.stripe_lock = &stripe;
}

bool Runtime::check_or_suspend(const Check& check, RequestId request_id, Time now,
                               Decision& decision) {
  return with_write_lock([&] {
    if (phase_ == Phase::kShuttingDown) {
      decision = {.error = CheckError::kNotReady};
    } else if (!core_.check(check, request_id, now, decision)) {
      return false;
    }
    rebind_budget_names(check, decision);
    return true;
  });
}

void Runtime::cancel_request(RequestId request_id) {
  with_write_lock([&] { core_.cancel(request_id, now()); });
}

CheckError Runtime::call_unless_shutting_down(std::function_ref<CheckError()> call) {
  return with_write_lock(
      [&] { return phase_ == Phase::kShuttingDown ? CheckError::kNotReady : call(); });
}

bool Runtime::release_permits(const Decision& decision) {
  if (decision.error != CheckError::kNone || !decision.ticket) return false;
  call_unless_shutting_down([&] { return core_.settle(*decision.ticket, {}, now()); });
  return true;
}

CheckError Runtime::settle(std::string_view ticket, std::span<const ActualCost> costs, Time now) {
  const auto verified = signer_.verify_ticket(ticket);
  return verified ? call_unless_shutting_down([&] { return core_.settle(*verified, costs, now); })
                  : CheckError::kUnknownTicket;
}

CheckError Runtime::charge(const CheckItem& item, std::string_view id, Time now) {
  return call_unless_shutting_down([&] { return core_.charge(item, id, now); });
}

CheckError Runtime::refund(const CheckItem& item, Time now) {
  return call_unless_shutting_down([&] { return core_.refund(item, now); });
}

bool Runtime::is_ready(ReaderIndex reader) {
  return with_read_lock(
      reader, [&](const Agent& core) { return phase_ == Phase::kServing && core.is_ready(); });
}

void Runtime::stop_waiting() {
  call_and_flush([this](Time time) {
    phase_ = Phase::kDraining;
    core_.stop_waiting(time);
  });
}

void Runtime::begin_shutdown() {
  if (catalog_cache_ && catalog_cache_->is_stale()) save_snapshot();
  shutdown_timer_.set_deadline(now() + kShutdownAckTimeout);
  call_and_flush([this](Time time) {
    phase_ = Phase::kShuttingDown;
    core_.begin_shutdown(time);
  });
}

void Runtime::on_link_opened(LinkId link) {
  call_and_flush([&](Time time) { core_.handle_connect(link, time); });
}

void Runtime::on_frame_received(LinkId link, const CoordinatorFrame& frame) {
  call_and_flush([&](Time time) {
    core_.handle_frame(link, frame, time);
    if (link == kCatalogLink) link_clients_.sync_links(core_.get_link_urls());
    const StoreBinding store = core_.get_store_binding(time);
    // `contact_age` is 0 only if this frame came from the catalog's store.
    if (catalog_cache_ && store.contact_age == Duration())
      catalog_cache_->record_store_contact(store.store_id);
    if (catalog_cache_ && core_.is_ready() && core_.is_coordinator_up()) {
      catalog_cache_->record_catalog_state(core_.get_catalog().get_version(),
                                           core_.get_fleet_size());
    }
  });
}

void Runtime::on_link_closed(LinkId link) {
  call_and_flush([&](Time time) { core_.handle_disconnect(link, time); });
}

void Runtime::on_link_drained(LinkId link) {
  if (with_read_lock(kFirstLoopReader, [&](const Agent& core) { return core.has_output(link); }))
    call_and_flush([](Time) {});
}

// On the first loop: runs `call` under the write lock, then sends the core's frames, sets its timer
// and delivers its decisions.
void Runtime::call_and_flush(std::function_ref<void(Time)> call) {
  std::unique_lock write_lock(lock_);
  const Time time = now();
  mailboxes_.set_delivery_scheduled(true);
  call(time);
  // Disconnecting one link calls this function again, which finds any other failed link.
  link::LinkClient* failed_client = nullptr;
  std::string link_error;
  link_clients_.for_each([&](LinkId link, link::LinkClient& client) {
    if (!client.is_congested())
      core_.flush(link, time, [&](const AgentFrame& frame) { client.enqueue_frame(frame); });
    if (core_.get_link_error(link).empty()) return;
    failed_client = &client;
    link_error = core_.get_link_error(link);
  });
  mailboxes_.set_delivery_scheduled(false);
  // An early tick is harmless, whereas postponing the timer would cost a system call each time.
  const Time deadline = tick_deadline_ = std::min(tick_deadline_, core_.get_deadline());

  const bool is_shutdown_complete = phase_ == Phase::kShuttingDown && core_.is_shutdown_complete();
  write_lock.unlock();

  tick_timer_.set_deadline(deadline);
  link_clients_.for_each([](LinkId, link::LinkClient& client) { client.send_queued_frames(); });
  mailboxes_.deliver_first_loop();
  if (failed_client != nullptr) failed_client->disconnect(link_error);
  if (is_shutdown_complete) loop_group_.stop();
}

void Runtime::save_snapshot() {
  catalog_cache_->save_snapshot(with_read_lock(kFirstLoopReader, [](const Agent& core) {
    return CatalogSnapshot{core.get_catalog().to_deltas(), core.get_fleet_size()};
  }));
}

}  // namespace allot::agent::runtime
