#pragma once

#include <deque>

#include "tests/support/raw_client.h"
#include "tests/support/server.h"
#include "tests/support/temp_dir.h"

namespace allot::test {

class AgentServer : public Server {
 public:
  // Does not start the process. `coordinator_url` becomes the last element of `flags`.
  AgentServer(const std::string& coordinator_url, StringList extra_flags);

  // `query` is such as "budget=api&key=alice".
  [[nodiscard]] ApiReply check(const std::string& query) const { return get("/v1/check?" + query); }
  [[nodiscard]] ApiReply post(const std::string& path, const Json& body) const {
    return send_request("POST", path, body.dump());
  }
  // Retries while the deny reason is "outage", which a slow machine can cause. Throws unless the
  // final status is 200 or 429.
  [[nodiscard]] ApiReply check_with_retry(const std::string& query) const;
  // Calls check_with_retry() for each of `queries`, and returns how many were allowed.
  [[nodiscard]] std::size_t count_allowed_queries(const StringList& queries,
                                                  std::int64_t cost = 1) const;
  [[nodiscard]] RawClient connect() const;
  // Waits until the metric `name` equals `value`.
  [[nodiscard]] bool wait_for_metric(const std::string& name, double value) const;
};

// Throws unless the budget is accepted.
void upload_budget(const ApiClient& coordinator, const std::string& name, const Json& budget);

// The agents of one coordinator, or of a cluster.
struct AgentGroup {
  // Sends `count` sequential checks round-robin over the agents, and returns how many were allowed.
  // Throws for any status except 200 and 429.
  [[nodiscard]] int count_allowed_checks(int count, const std::string& query) const;
  // Waits until every agent reports allot_coordinator_up.
  [[nodiscard]] bool wait_for_links() const;

  std::deque<AgentServer> agents;
};

// A running coordinator and its agents.
class StandaloneDeployment : public AgentGroup {
 public:
  explicit StandaloneDeployment(int agent_count, const StringList& agent_flags = {});

  // Starts an agent, and waits until it is ready. `url` defaults to the coordinator's.
  AgentServer& add_agent(StringList flags = {}, const std::string& url = "");
  void put_budget(const std::string& name, const Json& budget) const {
    upload_budget(coordinator, name, budget);
  }

  TempDir directory;
  Server coordinator;
};

}  // namespace allot::test
