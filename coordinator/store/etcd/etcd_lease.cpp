#include "coordinator/store/etcd/etcd_lease.h"

#include "common/process/log.h"
#include "common/process/random.h"

namespace allot::coordinator::etcd {
MemberSessionId generate_session_id() { return get_secure_random() >> 1 | 1; }

void grant_etcd_lease(EtcdClient& client, MemberSessionId session_id) {
  const auto seconds = std::chrono::ceil<std::chrono::seconds>(kMemberSessionTtl).count();
  EtcdResponse response = client.send_request(
      "lease/grant", std::format(R"({{"ID":"{}","TTL":{}}})", session_id, seconds));
  // "lease already exists": an earlier attempt succeeded, and its response was lost.
  if (!response.error.empty()) response = renew_etcd_lease(client, session_id);
  // Safe, since a coordinator stops granting kMemberSessionTtl after a renewal, whatever the TTL.
  if (response.ttl.count() > seconds) {
    get_logger().warn(
        "etcd granted a lease of {0} s where {1} s was requested, so a failover takes {0} s or "
        "more; its minimum TTL is 1.5 times its --election-timeout",
        response.ttl.count(), seconds);
  }
}

EtcdResponse renew_etcd_lease(EtcdClient& client, MemberSessionId session_id,
                              EtcdClient::RetryPolicy retry_policy) {
  EtcdResponse response = client.send_request(
      "lease/keepalive", std::format(R"({{"ID":"{}"}})", session_id), retry_policy);
  if (response.ttl.count() > 0 && response.ttl < kMemberSessionTtl) {
    throw StoreError(
        client.get_endpoints().format_error("use", "etcd's lease is shorter than requested"));
  }
  return response;
}

void revoke_etcd_lease(EtcdClient& client, MemberSessionId session_id) {
  client.send_request("lease/revoke", std::format(R"({{"ID":"{}"}})", session_id));
}

bool Fence::create_fencing_key(Txn txn) {
  const EtcdResponse response =
      client_.execute_txn(txn.put(key_, to_hex(write_count_), session_id_).else_read({{key_}}));
  if (!response.error.empty())
    throw StoreError(client_.get_endpoints().format_error("open", response.error));
  if (!response.succeeded && response.key_values.empty()) return false;
  confirmed_revision_ =
      response.succeeded ? response.revision : response.key_values.front().mod_revision;
  return true;
}

bool Fence::try_write_txn(Txn txn) {
  const std::string write_number = to_hex(++write_count_);
  txn.if_less(key_, write_number)
      .if_modified_since(key_, confirmed_revision_)
      .put(key_, write_number, session_id_);
  const bool was_outcome_unknown = std::exchange(outcome_unknown_, true);
  const EtcdClient::CallResult result = client_.execute_txn(txn.else_read({{key_}}));
  const KeyValue* fencing_key = result.key_values.empty() ? nullptr : &result.key_values.front();
  if (result.succeeded || (fencing_key != nullptr && fencing_key->value == write_number)) {
    confirmed_revision_ = fencing_key == nullptr ? result.revision : fencing_key->mod_revision;
    outcome_unknown_ = false;
    return true;
  }
  if (fencing_key != nullptr && fencing_key->mod_revision >= confirmed_revision_) {
    outcome_unknown_ = was_outcome_unknown;
    return false;
  }
  const std::string text =
      client_.get_endpoints().format_error("write", "this coordinator's lease has ended");
  if (result.maybe_duplicated) throw StoreOutcomeUnknown(text);
  throw StoreError(text);
}

}  // namespace allot::coordinator::etcd
