#pragma once

#include <memory>
#include <optional>
#include <string>

#include "agent/core/agent.h"
#include "agent/runtime/catalog_cache.h"
#include "agent/runtime/ledger_saver.h"
#include "agent/runtime/link_client.h"
#include "agent/runtime/mailbox_set.h"
#include "agent/runtime/ticket_signer.h"

namespace allot::agent::runtime {

inline constexpr int kMaxThreads = 256;
// How long a stopping agent waits for its shutdown frame to be acknowledged.
inline constexpr Duration kShutdownAckTimeout = std::chrono::seconds(1);

struct Options {
  std::string name;
  link::Options link;
  std::size_t thread_count = 1;
  bool has_external_threads = false;  // Whether application threads call the runtime.
  std::string data_directory;         // Empty to persist nothing.
  // Used if no coordinator responds at startup and `data_directory` has no catalog.
  std::optional<CatalogSnapshot> bootstrap_catalog;
  // The owner saves the core's ledger through Runtime::with_core(), without a `data_directory`.
  bool has_external_ledger_saver = false;
};

// Identifies the calling thread: its loop's index, or Runtime::get_external_reader_index().
enum class ReaderIndex : std::size_t {};

// A BucketHandle that several threads may pass to the runtime concurrently.
struct SharedBucketHandle {
  BucketHandle handle;                           // Guarded by the runtime's lock.
  std::atomic<SpinLock*> stripe_lock = nullptr;  // Must be held to read `handle`.
};

// Drives the agent's core for all frontends. The links and the core's timer run on the first loop.
// Methods are thread-safe unless noted. Frontends are constructed before EventLoopGroup::run() and
// destroyed after it returns; most call open_mailbox(), check() and cancel_request() through a
// PendingRequestTable.
class Runtime final : private link::LinkListener {
 public:
  // Throws if a file or the directory cannot be used.
  explicit Runtime(Options options);
  // Saves the spending that is still unreported, or logs how much of it is lost.
  ~Runtime() override;

  [[nodiscard]] EventLoopGroup& get_loop_group() { return loop_group_; }
  [[nodiscard]] const TicketSigner& get_signer() const { return signer_; }
  [[nodiscard]] ReaderIndex get_external_reader_index() const;

  // Returns the high bits of a RequestId. `callback` receives the decisions of pending checks with
  // those bits, on the loop `loop_index`.
  RequestId open_mailbox(std::size_t loop_index, DecisionCallback callback) {
    return mailboxes_.open_mailbox(loop_index, std::move(callback));
  }
  // Returns true and fills `decision`, whose strings view those of `check`. Returns false if the
  // check is pending under `request_id`.
  bool check(ReaderIndex reader, const Check& check, RequestId request_id, Time now,
             Decision& decision);
  // The steps of check(), for callers to whom a RequestId is expensive. The first two never
  // suspend, and change nothing if they return false. Only the first allows concurrent checks.
  bool try_check(ReaderIndex reader, const Check& check, Time now, Decision& decision);
  bool try_check_exclusive(const Check& check, Time now, Decision& decision);
  bool check_or_suspend(const Check& check, RequestId request_id, Time now, Decision& decision);
  // Agent::try_spend() for application threads. Takes one lock, where try_check() takes two.
  bool try_spend(const SharedBucketHandle& shared, Tokens cost, Time now, FastPathResult& result) {
    SpinLock* stripe = shared.stripe_lock.load(std::memory_order_acquire);
    if (stripe == nullptr) return false;
    const auto read_lock = lock_.acquire_read_lock(*stripe);
    return stripe == &stripes_[shared.handle.stripe] && phase_ != Phase::kShuttingDown &&
           core_.try_spend(shared.handle, cost, now, result);
  }
  // Points `shared` at the bucket of `item`.
  void refresh_handle(const CheckItem& item, SharedBucketHandle& shared);
  // A decision that is already in the mailbox is still delivered.
  void cancel_request(RequestId request_id);

  CheckError settle(std::string_view ticket, std::span<const ActualCost> costs, Time now);
  // Settles the ticket of `decision`, and returns whether it had one. For a frontend that cannot
  // return tickets, and gets one because a budget has just become a concurrency budget.
  bool release_permits(const Decision& decision);
  CheckError charge(const CheckItem& item, std::string_view id, Time now);
  CheckError refund(const CheckItem& item, Time now);

  // Returns read(core). `read` must be short, not call the runtime, and retain no reference.
  template <class Read>
  auto with_read_lock(ReaderIndex reader, Read read) {
    const auto read_lock = lock_.acquire_read_lock(static_cast<std::size_t>(reader));
    return read(std::as_const(core_));
  }
  // Runs `call` with exclusive access to the core, and schedules no flush.
  void with_core(std::function_ref<void(Agent&)> call) {
    const std::scoped_lock write_lock(lock_);
    call(core_);
  }
  // Whether the core can decide checks and shutdown has not begun.
  [[nodiscard]] bool is_ready(ReaderIndex reader);

  // The remaining methods must be called on the first loop.
  void reload_credentials() { link_clients_.reload_credentials(); }
  // Shutdown, step 1: decides the checks in wait queues, so that frontends can drain.
  void stop_waiting();
  // Step 2: releases all leases, and stops the loops after the acknowledgement or
  // kShutdownAckTimeout.
  void begin_shutdown();

 private:
  enum class Phase : std::uint8_t { kServing, kDraining, kShuttingDown };

  void on_link_opened(LinkId link) override;
  void on_frame_received(LinkId link, const CoordinatorFrame& frame) override;
  void on_link_closed(LinkId link) override;
  void on_link_drained(LinkId link) override;

  template <class Call>
  auto with_write_lock(Call call);
  CheckError call_unless_shutting_down(std::function_ref<CheckError()> call);
  void schedule_flush();
  void call_and_flush(std::function_ref<void(Time)> call);
  void save_snapshot();

  EventLoopGroup loop_group_;
  BigReaderLock lock_;
  StripeSpinLocks stripes_;
  MailboxSet mailboxes_{loop_group_, lock_};
  TicketSigner signer_;
  Incarnation incarnation_;
  std::unique_ptr<CatalogCache> catalog_cache_;  // Null without a data directory.
  std::unique_ptr<LedgerSaver> ledger_saver_;    // Null without a data directory.

  // Guarded by lock_.
  Agent core_;
  Phase phase_ = Phase::kServing;
  bool flush_scheduled_ = false;
  Time tick_deadline_ = kNever;

  link::LinkClientSet link_clients_;
  net::Timer tick_timer_;
  net::Timer shutdown_timer_;
};

}  // namespace allot::agent::runtime
