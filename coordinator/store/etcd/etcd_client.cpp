#include "coordinator/store/etcd/etcd_client.h"

#include <algorithm>
#include <format>
#include <ranges>
#include <thread>

#include "common/base/strings.h"
#include "common/process/clock.h"

namespace allot::coordinator::etcd {
namespace {

using namespace std::chrono_literals;

// What a failed attempt implies about the request.
struct ErrorClass {
  bool outcome_unknown = true;
  bool retryable = true;  // A retry at the same URL may succeed.
};

bool contains_any(std::string_view error, std::initializer_list<std::string_view> phrases) {
  return std::ranges::any_of(phrases, [&](auto phrase) { return error.contains(phrase); });
}

// Matches etcd's text, since the gateway's codes are too coarse: timeouts and rejections share one.
ErrorClass classify_error(std::string_view error) {
  if (contains_any(error, {"no leader", "too many requests"})) return {false, true};
  // etcd can detect that it is full after it has committed the write.
  if (contains_any(error, {"space exceeded"})) return {true, false};
  if (contains_any(
          error, {"too large", "larger than max", "too many operations", "permission denied",
                  "user name is empty", "CommonName", "HTTP request to an HTTPS", "bad certificate",
                  "certificate required", kGatewayDisabledError})) {
    return {false, false};
  }
  return {};
}

// The gateway is a gRPC client of its own node, and presents the node's server certificate. If that
// is rejected, the gateway reports only a failed connection.
std::string describe_gateway_error(const net::Url& url, const EtcdResponse& response) {
  if (!url.tls || !response.transport_failed) return response.error;
  return response.error +
         " (etcd's JSON gateway cannot connect to its own node; unless etcd is stopping, check "
         "that its --cert-file has the clientAuth extended key usage and is signed by its "
         "--trusted-ca-file)";
}

bool is_final_response(const EtcdResponse& response) {
  return response.error.empty() || response.compacted ||
         contains_any(response.error, {"lease not found", "lease already exists"});
}

http::Client::Request make_http_request(std::string_view path, std::string body) {
  // Without the header, a node that has no leader blocks requests and watches.
  return {
      "POST", std::format("/v3/{}", path), std::move(body), {{"Grpc-Metadata-Hasleader", "true"}}};
}

// etcd limits a page by key count. Returns the count that approximates kMaxPageBytes.
std::size_t compute_next_page_limit(const std::vector<KeyValue>& page) {
  constexpr std::size_t kMaxPageBytes = 2 << 20;
  std::size_t bytes = 1;
  for (const KeyValue& key_value : page) bytes += key_value.key.size() + key_value.value.size();
  return std::clamp<std::size_t>(kMaxPageBytes * page.size() / bytes, 1, 4 * page.size());
}

// `errors` has the last error of each of `urls`, or an empty string if it was not tried.
std::string format_url_errors(const std::vector<net::Url>& urls,
                              const std::vector<std::string>& errors) {
  std::vector<std::string> messages;
  for (const auto& [url, error] : std::views::zip(urls, errors)) {
    if (!error.empty()) messages.push_back(std::format("at {}: {}", url.to_string(), error));
  }
  return "cannot use etcd " + join_strings(messages, "; ");
}

}  // namespace

EtcdEndpoints::EtcdEndpoints(const EtcdOptions& options)
    : urls(options.urls), keys(options.prefix), may_create(options.may_create) {
  if (urls.empty()) throw StoreError("no URL of etcd was given");
  if (std::ranges::none_of(urls, &net::Url::tls)) return;
  tls = with_store_errors("open", [&] {
    return net::TlsContext::make_client(options.ca_file, options.cert_file, options.key_file);
  });
}

std::string EtcdEndpoints::format_error(std::string_view verb,
                                        std::string_view error_message) const {
  return std::format("cannot {} the store {} in etcd at {}: {}", verb, quote_untrusted(keys.prefix),
                     urls[preferred_index].to_string(), error_message);
}

EtcdClient::EtcdClient(EtcdEndpoints& endpoints) : endpoints_(endpoints) {
  for (const net::Url& url : endpoints.urls) {
    request_clients_.emplace_back(url, endpoints.tls);
    watch_clients_.emplace_back(url, endpoints.tls);
  }
}

EtcdClient::RetryPolicy EtcdClient::make_write_policy() { return {400ms, now() + 2s}; }

EtcdClient::CallResult EtcdClient::send_request(std::string_view path, std::string body,
                                                RetryPolicy retry_policy) {
  http::Client::Request request = make_http_request(path, std::move(body));
  request.io_timeout = retry_policy.initial_timeout;
  request.deadline = retry_policy.deadline;
  const std::size_t url_count = endpoints_.urls.size();
  std::vector<std::string> errors(url_count);
  std::size_t permanent_failure_count = 0;  // Consecutive.
  bool outcome_unknown = false;
  for (std::size_t attempt = 1, index = endpoints_.preferred_index;; ++attempt) {
    const Time start = now();
    ErrorClass error_class;
    // A timeout is the least informative error, so it never replaces another. Its own text is not
    // used, since one attempt's duration would be misleading.
    std::string& error_message = errors[index];
    if (error_message.empty()) error_message = "it timed out";
    try {
      EtcdResponse response = parse_response(request_clients_[index].send(request).body);
      endpoints_.latest_revision.fetch_max(response.revision);
      if (is_final_response(response)) return {std::move(response), outcome_unknown};
      error_message = describe_gateway_error(endpoints_.urls[index], response);
      error_class = classify_error(response.error);
    } catch (const http::UnreachableError& error) {
      error_class = {.outcome_unknown = false, .retryable = now() - start >= request.io_timeout};
      // A timeout while connecting has both types.
      if (dynamic_cast<const http::TimeoutError*>(&error) == nullptr) error_message = error.what();
    } catch (const http::TimeoutError&) {
      error_class = {.outcome_unknown = true, .retryable = true};
    } catch (const std::runtime_error& error) {
      error_message = error.what();
      error_class = classify_error(error_message);
    }
    outcome_unknown = outcome_unknown || error_class.outcome_unknown;
    permanent_failure_count = error_class.retryable ? 0 : permanent_failure_count + 1;
    std::size_t failed_index = std::exchange(index, (index + 1) % url_count);
    endpoints_.preferred_index.compare_exchange_strong(failed_index, index);
    if (now() - start >= request.io_timeout) request.io_timeout += request.io_timeout / 2;
    if (permanent_failure_count >= url_count) break;
    if (attempt % url_count == 0) {
      if (retry_policy.single_cycle) break;
      std::this_thread::sleep_for(25ms);
    }
    if (now() >= retry_policy.deadline) break;
  }
  if (outcome_unknown) throw StoreOutcomeUnknown(format_url_errors(endpoints_.urls, errors));
  throw StoreError(format_url_errors(endpoints_.urls, errors));
}

EtcdClient::CallResult EtcdClient::execute_txn(const Txn& txn, RetryPolicy retry_policy) {
  std::string body = txn.to_json();
  endpoints_.written_bytes += body.size();
  return send_request("kv/txn", std::move(body), retry_policy);
}

EtcdResponse EtcdClient::read_range(const RangeRequest& request) {
  try {
    EtcdResponse response = send_request("kv/range", request.to_json(), {600ms, now() + 3s});
    if (response.compacted) throw CompactedError();
    return response;
  } catch (const StoreOutcomeUnknown& error) {
    throw StoreError(error.what());
  }
}

EtcdRevision EtcdClient::scan_range(RangeRequest request,
                                    std::function_ref<void(KeyValue&)> visit) {
  if (request.limit == 0) request.limit = 64;
  for (bool has_more = true; has_more;) {
    EtcdResponse page = read_range(request);
    if (request.revision == 0) request.revision = page.revision;
    has_more = page.has_more && !page.key_values.empty();
    if (has_more) {
      request.range.start_key = get_successor_key(page.key_values.back().key);
      request.limit = compute_next_page_limit(page.key_values);
    }
    for (KeyValue& key_value : page.key_values) visit(key_value);
  }
  return request.revision;
}

void EtcdClient::watch_range(const KeyRange& range, EtcdRevision start_revision,
                             Duration idle_timeout, std::function_ref<void(EtcdResponse&)> visit) {
  std::size_t index = endpoints_.preferred_index;
  if (index == last_watch_index_) index = (index + 1) % request_clients_.size();
  last_watch_index_ = index;
  http::Client::Request request =
      make_http_request("watch", make_watch_request(range, start_revision));
  request.io_timeout = idle_timeout;
  bool visiting = false;
  std::string line;
  request.on_body = [&](std::string_view data) {
    for (std::size_t end = 0; (end = data.find('\n')) != data.npos; data.remove_prefix(end + 1)) {
      EtcdResponse message = parse_response(std::exchange(line, {}).append(data.substr(0, end)));
      if (!message.error.empty()) throw std::runtime_error(message.error);
      if (message.cancelled && !message.compacted) throw std::runtime_error("it was cancelled");
      endpoints_.latest_revision.fetch_max(message.revision);
      visiting = true;
      if (message.compacted) throw CompactedError();
      visit(message);
      visiting = false;
    }
    line += data;
  };
  std::string error_message;
  try {
    error_message = parse_response(watch_clients_[index].send(request).body).error;
  } catch (const std::runtime_error& error) {
    if (visiting) throw;
    error_message = error.what();
  }
  throw StoreError(std::format("cannot watch etcd at {}: {}", endpoints_.urls[index].to_string(),
                               error_message));
}

void EtcdClient::cancel_requests() {
  for (http::Client& client : request_clients_) client.cancel();
  for (http::Client& client : watch_clients_) client.cancel();
}

}  // namespace allot::coordinator::etcd
