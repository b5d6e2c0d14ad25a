#pragma once

#include "coordinator/core/bucket/idle_bucket_table.h"
#include "coordinator/core/bucket/token_pool.h"
#include "coordinator/core/catalog/catalog.h"
#include "coordinator/core/session/outbox.h"

namespace allot::coordinator {

// An open or active bucket: its pool, and its persistence and recall state. Not thread-safe.
struct Bucket {
  BucketId id;
  BudgetState* budget_state = nullptr;
  std::uint32_t shard = 0;
  TierId tier = 0;
  TokenPool pool;

  bool counted_as_key = false;  // Included in BudgetState::key_count.
  bool in_idle_table = false;
  bool persisted = false;  // The store has a record of it.
  bool dirty = false;      // The stored record is out of date.
  bool receipts_changed = false;
  // How many more tokens the stored record allows to leave the pool, and until when.
  Tokens write_ahead_tokens;
  Time record_valid_until;
  Time last_expiry;  // The latest of all leases so far.

  struct PendingRequest {
    LinkId link = 0;
    BucketReport request;
  };
  struct RecallState {
    Time deadline = kNever;  // kNever while no recall is open.
    std::size_t pending_reply_count = 0;
    Tokens required_tokens;  // Enough for all `pending_requests`.
    bool reset_pending = false;
    std::vector<PendingRequest> pending_requests;
    std::optional<Time> last_ended_at;
    bool leased_since_end = false;
  } recall;

  // Undoes a tier change for which tokens were only escrowed, if all are released unspent.
  struct TierRollback {
    TierId tier = 0;
    Limit limit;
    MeterState meter_state;
    std::uint32_t change_count = 0;  // The pool's, just after the tier change.
  };
  std::unique_ptr<TierRollback> tier_rollback;

  bool depleted = false;  // The fleet ran out of tokens, and the pool has not refilled since.
  Time overloaded_since = kNever;

  // Returns the time as of which the bucket was opened.
  [[nodiscard]] Time get_time() const { return pool.get_clock().now; }
  [[nodiscard]] bool is_recalling() const { return recall.deadline != kNever; }
  [[nodiscard]] bool should_persist() const {
    return budget_state->should_persist(pool.get_limit());
  }
  // Records that `amount` has left the pool.
  void debit_write_ahead_tokens(Tokens amount) {
    write_ahead_tokens -= amount;
    dirty |= write_ahead_tokens < Tokens();
  }
};

// Returns the pool of `idle` at `clock`, after applying each later revision of the budget.
TokenPool activate_bucket(const BudgetState& budget_state, std::string_view key, IdleBucket idle,
                          ClockReading clock);
BucketRecord make_bucket_record(const BudgetState& budget_state, TierId tier,
                                const TokenPool& pool);
IdleBucket to_idle_bucket(BudgetState& budget_state, std::string_view key,
                          const BucketRecord& record);

}  // namespace allot::coordinator
