#include "tests/support/load_generator.h"

#include <algorithm>

namespace allot::test {
namespace {

constexpr std::chrono::milliseconds kCheckInterval(1);

using enum LoadGenerator::Response::Kind;

LoadGenerator::Response::Kind classify_response(const HttpResponse& response) {
  if (response.status != 200 && response.status != 429) return kUnexpectedStatus;
  const Json body = Json::parse(response.body);
  if (response.status == 200) return body.value("degraded", false) ? kDegraded : kAllowed;
  return body.value("reason", "") == "outage" ? kOutage : kDenied;
}

}  // namespace

LoadGenerator::LoadGenerator(const AgentServer& agent, StringList queries)
    : queries_(std::move(queries)), thread_([this, &agent](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          run_connection(agent, stop);
          std::this_thread::sleep_for(10 * kCheckInterval);
        }
      }) {}

std::vector<LoadGenerator::Response> LoadGenerator::get_responses(Clock::time_point since) const {
  const std::scoped_lock lock(mutex_);
  return {std::ranges::lower_bound(responses_, since, {}, &Response::sent_at), responses_.end()};
}

bool LoadGenerator::wait_for_responses(int count) const {
  return wait_until(
      [this, target_count = response_count + count] { return response_count >= target_count; });
}

void LoadGenerator::run_connection(const AgentServer& agent, const std::stop_token& stop) {
  bool ready = false;
  try {
    RawClient client = agent.connect();
    const HttpResponse health = client.get("/readyz");
    ready = health.status == 200 && health.get_header("connection") != "close";
    while (ready && !stop.stop_requested()) {
      const std::size_t query = response_count % queries_.size();
      const Clock::time_point sent_at = Clock::now();
      const HttpResponse response = client.get("/v1/check?" + queries_[query]);
      record_response({query, classify_response(response), sent_at, Clock::now()});
      ready = response.get_header("connection") != "close";
      std::this_thread::sleep_for(kCheckInterval);
    }
  } catch (const std::runtime_error&) {
    if (ready) ++dropped_count;
  }
}

void LoadGenerator::record_response(const Response& response) {
  if (response.kind == kAllowed) ++allowed_count;
  if (response.kind == kDegraded) ++degraded_count;
  if (response.kind == kUnexpectedStatus) ++unexpected_status_count;
  ++response_count;
  const std::scoped_lock lock(mutex_);
  responses_.push_back(response);
}

}  // namespace allot::test
