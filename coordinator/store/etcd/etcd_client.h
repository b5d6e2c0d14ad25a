#pragma once

#include <atomic>
#include <deque>
#include <functional>

#include "common/http/client.h"
#include "coordinator/store/cluster_store.h"
#include "coordinator/store/etcd/etcd_options.h"
#include "coordinator/store/etcd/messages.h"

namespace allot::coordinator::etcd {

// etcd has compacted the revision that a read requested.
class CompactedError : public StoreError {
 public:
  CompactedError() : StoreError("etcd compacted its history during a read") {}
};

// The state that all EtcdClients of one store share. Thread-safe.
struct EtcdEndpoints {
  explicit EtcdEndpoints(const EtcdOptions& options);

  // Runs `action`, and converts its std::runtime_error (invalid store contents) to a StoreError.
  auto with_store_errors(std::string_view verb, auto action) const {
    try {
      return action();
    } catch (const StoreError&) {
      throw;
    } catch (const std::runtime_error& error) {
      throw StoreError(format_error(verb, error.what()));
    }
  }
  [[nodiscard]] std::string format_error(std::string_view verb,
                                         std::string_view error_message) const;

  const std::vector<net::Url> urls;
  const KeyLayout keys;
  const bool may_create;
  std::shared_ptr<net::TlsContext> tls;
  std::atomic<std::size_t> preferred_index = 0;   // The URL to try first.
  std::atomic<EtcdRevision> latest_revision = 0;  // The maximum in any response.
  // An estimate of what this store added to the history.
  std::atomic<std::uint64_t> written_bytes = 0;
};

// One thread's connections to etcd. A failed request is retried at each URL in turn, so every
// request must be safe to repeat and to arrive late. Failures throw StoreError.
class EtcdClient {
 public:
  struct RetryPolicy {
    Duration initial_timeout;  // Grows by 50% after each attempt that times out.
    Time deadline;
    bool single_cycle = false;  // Each URL is tried at most once.
  };
  struct CallResult : EtcdResponse {
    bool maybe_duplicated = false;  // An earlier attempt may have been executed too.
  };

  explicit EtcdClient(EtcdEndpoints& endpoints);

  [[nodiscard]] EtcdEndpoints& get_endpoints() const { return endpoints_; }
  [[nodiscard]] const KeyLayout& get_keys() const { return endpoints_.keys; }

  // Returns, rather than throws, the errors "lease not found", "lease already exists" and
  // "compacted". Throws StoreOutcomeUnknown if the request may have been executed.
  CallResult send_request(std::string_view path, std::string body,
                          RetryPolicy retry_policy = make_write_policy());
  CallResult execute_txn(const Txn& txn, RetryPolicy retry_policy = make_write_policy());

  // Throws CompactedError.
  EtcdResponse read_range(const RangeRequest& request);
  // Reads in pages, all at one revision, which it returns. Throws CompactedError.
  EtcdRevision scan_range(RangeRequest request, std::function_ref<void(KeyValue&)> visit);

  // Visits a watch's messages until it fails or is idle for `idle_timeout`, and then throws. The
  // next watch uses another URL. Also throws CompactedError, and any exception of `visit`.
  [[noreturn]] void watch_range(const KeyRange& range, EtcdRevision start_revision,
                                Duration idle_timeout,
                                std::function_ref<void(EtcdResponse&)> visit);

  // Permanently fails the request in flight and all later ones. Thread-safe.
  void cancel_requests();

  static RetryPolicy make_write_policy();

 private:
  EtcdEndpoints& endpoints_;
  std::deque<http::Client> request_clients_;
  // Separate, since a watch's visitor may send requests.
  std::deque<http::Client> watch_clients_;
  std::optional<std::size_t> last_watch_index_;
};

// Calls `read`, and retries if it throws CompactedError.
auto retry_on_compaction(auto read) {
  constexpr int kMaxAttempts = 3;
  for (int attempt = 1;; ++attempt) {
    try {
      return read();
    } catch (const CompactedError&) {
      if (attempt == kMaxAttempts) throw;
    }
  }
}

}  // namespace allot::coordinator::etcd
