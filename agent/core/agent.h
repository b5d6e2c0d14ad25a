#pragma once

#include <functional>
#include <memory>

#include <string>
#include <vector>

#include "agent/core/bucket/ledger.h"
#include "agent/core/catalog.h"
#include "agent/core/check.h"
#include "agent/core/options.h"
#include "common/base/latency_histogram.h"

namespace allot::agent {

// The agent's state machine. It takes checks, frames and `now`, and produces decisions, frames and
// a deadline, without I/O. Calls need exclusive access, except that the const ones and those that
// lock stripes may run concurrently. `now` may be earlier than in a previous call. After exclusive
// calls the driver calls flush(), get_deadline() and get_link_error(); doing so once for many calls
// batches the lease requests.
class Agent {
 public:
  Agent(const Options& options, DecisionListener& listener, Time now);
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;
  ~Agent();

  // Returns true with `decision` set, or false if the check was suspended under `request_id`.
  bool check(const Check& check, RequestId request_id, Time now, Decision& decision);
  // The fast path: decides `check` if that changes only its buckets. Otherwise it changes nothing
  // and returns false, and the driver calls check().
  bool try_check(const Check& check, StripeLocks& locks, Time now, Decision& decision);
  // The same with exclusive access, so it may also issue a ticket.
  bool try_check(const Check& check, Time now, Decision& decision);
  // Returns a null handle if the agent has no such bucket.
  [[nodiscard]] BucketHandle find(const CheckItem& item) const;
  // Allows a simple check without looking up names. If it returns false it has changed nothing. The
  // caller must lock `handle.stripe`.
  bool try_spend(const BucketHandle& handle, Tokens cost, Time now, FastPathResult& result);
  // Drops a suspended check. It spends nothing, and the listener is not called.
  void cancel(RequestId request_id, Time now);

  // Settling a ticket again before it expires changes nothing.
  CheckError settle(Ticket ticket, std::span<const ActualCost> costs, Time now);
  // Spends unconditionally. A repeat of a recent non-empty `id` changes nothing.
  CheckError charge(const CheckItem& item, std::string_view id, Time now);
  // Refunds tokens that were spent through this agent at an unknown time.
  CheckError refund(const CheckItem& item, Time now);

  // The URL of each link that the driver should keep; empty for kCatalogLink and for unused links.
  // When handle_frame() changes one, the driver closes that link without calling
  // handle_disconnect().
  [[nodiscard]] const std::vector<std::string>& get_link_urls() const;
  void handle_connect(LinkId link, Time now);
  // Also when an attempt to connect fails.
  void handle_disconnect(LinkId link, Time now);
  void handle_frame(LinkId link, const CoordinatorFrame& frame, Time now);
  // Whether flush() has something to send.
  [[nodiscard]] bool has_output(LinkId link) const;
  void flush(LinkId link, Time now, std::function_ref<void(const AgentFrame&)> send);
  // If not empty, the driver must close the link and call handle_disconnect().
  [[nodiscard]] std::string_view get_link_error(LinkId link) const;
  // Whether any link has output or has failed.
  [[nodiscard]] bool needs_flush() const;

  [[nodiscard]] Time get_deadline() const;
  void tick(Time now);

  // Decides every check in a wait queue, and lets no more checks wait for tokens.
  void stop_waiting(Time now);
  // Releases all leases, and then sends the shutdown frame. No check may follow.
  void begin_shutdown(Time now);
  // Whether every open link has acknowledged the shutdown frame.
  [[nodiscard]] bool is_shutdown_complete() const;

  // For the driver to save and restore, and to total.
  Ledger& get_ledger();

  [[nodiscard]] bool is_ready() const;
  // Whether every shard has a coordinator that responds.
  [[nodiscard]] bool is_coordinator_up() const;
  // Whether a link was rejected for its store id, and has not been open since.
  [[nodiscard]] bool has_store_mismatch() const;
  [[nodiscard]] StoreBinding get_store_binding(Time now) const;
  [[nodiscard]] const Catalog& get_catalog() const;
  [[nodiscard]] std::uint32_t get_fleet_size() const;
  [[nodiscard]] Duration get_round_trip() const;
  // From each lease request to its grant, including any recall or commit in between.
  [[nodiscard]] const LatencyHistogram& get_lease_latencies() const;
  struct Sizes {
    std::size_t bucket_count = 0;
    std::size_t pending_count = 0;
    std::size_t ticket_count = 0;
  };
  [[nodiscard]] Sizes get_sizes() const;

 private:
  class Impl;
  std::indirect<Impl> impl_;
};

}  // namespace allot::agent
