#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "tests/support/standalone_deployment.h"

namespace allot::test {

// Sends sequential checks to an agent from a background thread, and reconnects as needed. The
// counters and get_responses() are thread-safe.
class LoadGenerator {
 public:
  using Clock = std::chrono::steady_clock;
  struct Response {
    enum class Kind : std::uint8_t { kAllowed, kDegraded, kOutage, kDenied, kUnexpectedStatus };
    std::size_t query_index = 0;  // Index into `queries`.
    Kind kind = Kind::kUnexpectedStatus;
    Clock::time_point sent_at;
    Clock::time_point received_at;
  };

  LoadGenerator(const AgentServer& agent, std::string query)
      : LoadGenerator(agent, StringList{std::move(query)}) {}
  // Sends `queries` round-robin.
  LoadGenerator(const AgentServer& agent, StringList queries);

  // Returns the responses to the checks sent at or after `since`, in order.
  [[nodiscard]] std::vector<Response> get_responses(Clock::time_point since = {}) const;
  // Waits for `count` more responses.
  [[nodiscard]] bool wait_for_responses(int count = 50) const;
  void stop() { thread_ = {}; }

  std::atomic<int> response_count = 0;
  std::atomic<int> allowed_count = 0;            // Allowed and not degraded.
  std::atomic<int> degraded_count = 0;           // Allowed by on_outage.
  std::atomic<int> unexpected_status_count = 0;  // Neither 200 nor 429.
  std::atomic<int> dropped_count = 0;            // Unanswered checks on established connections.

 private:
  void run_connection(const AgentServer& agent, const std::stop_token& stop);
  void record_response(const Response& response);

  StringList queries_;
  mutable std::mutex mutex_;
  std::vector<Response> responses_;
  std::jthread thread_;
};

}  // namespace allot::test
