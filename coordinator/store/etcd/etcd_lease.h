#pragma once

#include "coordinator/store/etcd/etcd_client.h"

// A member session is an etcd lease with the same id.
namespace allot::coordinator::etcd {

// Returns a random positive int64, as etcd requires of a lease id.
MemberSessionId generate_session_id();
void grant_etcd_lease(EtcdClient& client, MemberSessionId session_id);
// The response's `ttl` is 0 if the lease has expired or was revoked.
EtcdResponse renew_etcd_lease(
    EtcdClient& client, MemberSessionId session_id,
    EtcdClient::RetryPolicy retry_policy = EtcdClient::make_write_policy());
void revoke_etcd_lease(EtcdClient& client, MemberSessionId session_id);

// Orders a session's writes. Each increments the number in a leased fencing key, so no write
// commits twice, after a later one, after the session has ended, or after etcd has lost an earlier
// one. Not thread-safe.
class Fence {
 public:
  Fence(EtcdClient& client, MemberSessionId session_id)
      : client_(client),
        session_id_(session_id),
        key_(client.get_keys().fences + to_hex(session_id)) {}

  // Executes `txn`, unfenced, and creates the fencing key in it. Returns whether the key exists.
  bool create_fencing_key(Txn txn);
  // Returns false if a condition of `txn` failed. Throws StoreError if the session has ended.
  [[nodiscard]] bool try_write_txn(Txn txn);
  void write_txn(Txn txn) { static_cast<void>(try_write_txn(std::move(txn))); }
  // Writes and clears `txn` if it is full.
  void flush_if_full(Txn& txn) {
    if (txn.is_full()) write_txn(std::exchange(txn, {}));
  }
  // Returns the revision of the session's last write. If that write's outcome is unknown, it first
  // commits an empty one.
  EtcdRevision resolve_last_revision() {
    if (outcome_unknown_) write_txn({});
    return confirmed_revision_;
  }

 private:
  EtcdClient& client_;
  MemberSessionId session_id_;
  std::string key_;
  std::uint64_t write_count_ = 0;
  EtcdRevision confirmed_revision_ = 0;
  bool outcome_unknown_ = false;
};

}  // namespace allot::coordinator::etcd
