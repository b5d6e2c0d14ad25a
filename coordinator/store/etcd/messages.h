#pragma once

#include <vector>

#include "coordinator/store/etcd/key_layout.h"

// The requests and responses of etcd's JSON gateway.
namespace allot::coordinator::etcd {

struct RangeRequest {
  KeyRange range;
  EtcdRevision revision = 0;  // 0 is the latest.
  std::size_t limit = 0;      // 0 is unlimited.
  bool keys_only = false;
  bool count_only = false;

  [[nodiscard]] std::string to_json() const;
};

std::string make_watch_request(const KeyRange& range, EtcdRevision start_revision);

// Builds a transaction. If all conditions are true, etcd applies the writes; otherwise it runs the
// reads. No two writes may affect the same key, unless both erase it.
class Txn {
 public:
  // Both are false if `key` does not exist.
  Txn& if_equal(const std::string& key, std::string_view value);
  Txn& if_less(const std::string& key, std::string_view value);
  Txn& if_present(const std::string& key);
  Txn& if_absent(const KeyRange& range) { return if_none_created_after(range, 0); }
  Txn& if_none_created_after(const KeyRange& range, EtcdRevision revision);
  Txn& if_none_modified_after(const KeyRange& range, EtcdRevision revision);
  Txn& if_modified_since(const std::string& key, EtcdRevision revision);
  Txn& if_modified_at(const std::string& key, EtcdRevision revision);

  Txn& put(const std::string& key, std::string_view value, MemberSessionId lease = 0);
  Txn& erase(const KeyRange& range);
  Txn& else_read(const RangeRequest& request);

  // While this is false, a few small writes and one of up to 1 MiB may still be added.
  [[nodiscard]] bool is_full() const;
  [[nodiscard]] std::string to_json() const;

 private:
  Txn& add_condition(const KeyRange& range, std::string_view target, std::string_view result,
                     std::string_view operand);

  std::string conditions_;
  std::string success_ops_;
  std::string failure_ops_;
  std::size_t success_op_count_ = 0;
};

struct KeyValue {
  std::string key;
  std::string value;
  EtcdRevision mod_revision = 0;
  bool deleted = false;  // Only in a watch.
};

// Any response, or one message of a watch. Each sets only some of the fields.
struct EtcdResponse {
  EtcdRevision revision = 0;
  std::int64_t raft_term = 0;  // Of the leader that the node follows.
  std::vector<KeyValue> key_values;
  std::int64_t count = 0;
  bool has_more = false;
  bool succeeded = false;
  std::chrono::seconds ttl{};
  bool cancelled = false;
  bool compacted = false;         // The requested revision has been compacted.
  bool transport_failed = false;  // The gateway's gRPC connection to its own node failed.
  std::string error;              // Also set if the response cannot be parsed.
};
EtcdResponse parse_response(std::string_view text);

// The `error` of a response from a server that has no /v3/ paths.
inline constexpr std::string_view kGatewayDisabledError =
    "its JSON gateway is off (404 for /v3/); start etcd with --enable-grpc-gateway, or put "
    "\"enable-grpc-gateway: true\" in its --config-file";

}  // namespace allot::coordinator::etcd
