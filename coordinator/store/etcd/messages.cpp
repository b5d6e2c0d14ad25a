#include "coordinator/store/etcd/messages.h"

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <boost/json/monotonic_resource.hpp>
#include <boost/json/parse.hpp>
#include <boost/json/value.hpp>

namespace allot::coordinator::etcd {
namespace {

namespace json = boost::json;

std::string encode_base64(std::string_view bytes) {
  return absl::Base64Escape({bytes.data(), bytes.size()});
}

std::string format_range_fields(const KeyRange& range) {
  return std::format(R"("key":"{}","range_end":"{}")", encode_base64(range.start_key),
                     encode_base64(range.end_key));
}

std::string& append_separator(std::string& list) { return list.empty() ? list : list += ','; }

// etcd omits a field that is false, zero or empty.
const json::value* find_field(const json::value& object, const char* name) {
  return object.as_object().if_contains(name);
}

absl::string_view get_string_field(const json::value& object, const char* name) {
  const json::value* found = find_field(object, name);
  if (found == nullptr) return {};
  return {found->as_string().data(), found->as_string().size()};
}

bool get_bool_field(const json::value& object, const char* name) {
  const json::value* found = find_field(object, name);
  return found != nullptr && found->as_bool();
}

std::int64_t get_integer_field(const json::value& object, const char* name) {
  const absl::string_view text = get_string_field(object, name);
  std::int64_t number = 0;
  if (!text.empty() && !absl::SimpleAtoi(text, &number)) throw std::invalid_argument(name);
  return number;
}

std::string get_bytes_field(const json::value& object, const char* name) {
  std::string bytes;
  if (!absl::Base64Unescape(get_string_field(object, name), &bytes))
    throw std::invalid_argument(name);
  return bytes;
}

const json::array& get_array_field(const json::value& object, const char* name) {
  static const json::array empty_array;
  const json::value* found = find_field(object, name);
  return found == nullptr ? empty_array : found->as_array();
}

KeyValue parse_key_value(const json::value& kv) {
  return {get_bytes_field(kv, "key"), get_bytes_field(kv, "value"),
          get_integer_field(kv, "mod_revision")};
}

void append_key_values(const json::value& body, std::vector<KeyValue>& key_values) {
  for (const json::value& kv : get_array_field(body, "kvs"))
    key_values.push_back(parse_key_value(kv));
  for (const json::value& event : get_array_field(body, "events")) {
    key_values.emplace_back(parse_key_value(event.at("kv"))).deleted =
        get_string_field(event, "type") == "DELETE";
  }
  for (const json::value& response : get_array_field(body, "responses")) {
    if (const json::value* range = find_field(response, "response_range"))
      append_key_values(*range, key_values);
  }
}

EtcdResponse parse_error(const json::value& status) {
  constexpr int kGrpcUnavailable = 14;
  const std::string text(get_string_field(status, "message"));
  const json::value* code = find_field(status, "code");
  // The text of a transport error varies, but etcd's own errors all have this prefix.
  const bool transport_failed =
      code != nullptr && *code == kGrpcUnavailable && !text.starts_with("etcdserver:");
  return {.compacted = text.ends_with("has been compacted"),
          .transport_failed = transport_failed,
          .error = quote_untrusted(text)};
}

EtcdResponse parse_response_body(const json::value& body) {
  // A stream wraps each message, and its errors too.
  if (const json::value* result = find_field(body, "result")) return parse_response_body(*result);
  if (const json::value* error = find_field(body, "error"))
    return parse_error(error->is_object() ? *error : body);
  // From etcd 3.6 on, an error outside a stream has only "code" and "message".
  if (find_field(body, "code") != nullptr) return parse_error(body);
  EtcdResponse response{.revision = get_integer_field(body.at("header"), "revision"),
                        .raft_term = get_integer_field(body.at("header"), "raft_term"),
                        .count = get_integer_field(body, "count"),
                        .has_more = get_bool_field(body, "more"),
                        .succeeded = get_bool_field(body, "succeeded"),
                        .ttl = std::chrono::seconds(get_integer_field(body, "TTL")),
                        .cancelled = get_bool_field(body, "canceled"),
                        .compacted = get_integer_field(body, "compact_revision") != 0};
  append_key_values(body, response.key_values);
  return response;
}

}  // namespace

std::string RangeRequest::to_json() const {
  return std::format(R"({{{},"revision":{},"limit":{},"keys_only":{},"count_only":{}}})",
                     format_range_fields(range), revision, limit, keys_only, count_only);
}

std::string make_watch_request(const KeyRange& range, EtcdRevision start_revision) {
  return std::format(R"({{"create_request":{{{},"start_revision":{}}}}})",
                     format_range_fields(range), start_revision);
}

Txn& Txn::add_condition(const KeyRange& range, std::string_view target, std::string_view result,
                        std::string_view operand) {
  append_separator(conditions_) += std::format(R"({{{},"target":"{}","result":"{}",{}}})",
                                               format_range_fields(range), target, result, operand);
  return *this;
}

Txn& Txn::if_equal(const std::string& key, std::string_view value) {
  return add_condition({key}, "VALUE", "EQUAL",
                       std::format(R"("value":"{}")", encode_base64(value)));
}

Txn& Txn::if_less(const std::string& key, std::string_view value) {
  return add_condition({key}, "VALUE", "LESS",
                       std::format(R"("value":"{}")", encode_base64(value)));
}

Txn& Txn::if_present(const std::string& key) {
  return add_condition({key}, "CREATE", "GREATER", R"("create_revision":0)");
}

Txn& Txn::if_none_created_after(const KeyRange& range, EtcdRevision revision) {
  return add_condition(range, "CREATE", "LESS",
                       std::format(R"("create_revision":{})", revision + 1));
}

Txn& Txn::if_none_modified_after(const KeyRange& range, EtcdRevision revision) {
  return add_condition(range, "MOD", "LESS", std::format(R"("mod_revision":{})", revision + 1));
}

Txn& Txn::if_modified_since(const std::string& key, EtcdRevision revision) {
  return add_condition({key}, "MOD", "GREATER", std::format(R"("mod_revision":{})", revision - 1));
}

Txn& Txn::if_modified_at(const std::string& key, EtcdRevision revision) {
  return add_condition({key}, "MOD", "EQUAL", std::format(R"("mod_revision":{})", revision));
}

Txn& Txn::put(const std::string& key, std::string_view value, MemberSessionId lease) {
  append_separator(success_ops_).append(R"({"request_put":{"key":")").append(encode_base64(key));
  success_ops_.append(R"(","value":")").append(encode_base64(value));
  if (lease != 0) success_ops_.append(R"(","lease":")").append(std::to_string(lease));
  success_ops_.append(R"("}})");
  ++success_op_count_;
  return *this;
}

Txn& Txn::erase(const KeyRange& range) {
  append_separator(success_ops_) +=
      std::format(R"({{"request_delete_range":{{{}}}}})", format_range_fields(range));
  ++success_op_count_;
  return *this;
}

Txn& Txn::else_read(const RangeRequest& request) {
  append_separator(failure_ops_) += std::format(R"({{"request_range":{}}})", request.to_json());
  return *this;
}

// By default, etcd accepts 128 operations and 1.5 MiB per transaction.
bool Txn::is_full() const { return success_op_count_ >= 120 || success_ops_.size() >= 512 << 10; }

std::string Txn::to_json() const {
  return std::format(R"({{"compare":[{}],"success":[{}],"failure":[{}]}})", conditions_,
                     success_ops_, failure_ops_);
}

EtcdResponse parse_response(std::string_view text) {
  // The gateway's own 404s are JSON. This is Go's reply for a path with no handler.
  if (text.starts_with("404 page not found")) return {.error = std::string(kGatewayDisabledError)};
  try {
    json::monotonic_resource memory;
    return parse_response_body(json::parse(text, &memory));
  } catch (const std::exception&) {
    return {.error = "its response is not from etcd's JSON gateway: " + quote_untrusted(text)};
  }
}

}  // namespace allot::coordinator::etcd
