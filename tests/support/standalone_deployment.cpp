#include "tests/support/standalone_deployment.h"

#include <algorithm>

namespace allot::test {

AgentServer::AgentServer(const std::string& coordinator_url, StringList extra_flags)
    : Server("allot-agent", std::move(extra_flags)) {
  flags.insert(flags.end(), {"--coordinator", coordinator_url});
}

ApiReply AgentServer::check_with_retry(const std::string& query) const {
  ApiReply reply;
  const bool is_decided = wait_until([&] {
    reply = check(query);
    return reply.parse_json().value("reason", "") != "outage";
  });
  if (is_decided && (reply.status == 200 || reply.status == 429)) return reply;
  throw std::runtime_error(query + " was not decided: " + reply.body);
}

std::size_t AgentServer::count_allowed_queries(const StringList& queries, std::int64_t cost) const {
  return std::ranges::count_if(queries, [&](const std::string& query) {
    return check_with_retry(query + "&cost=" + std::to_string(cost)).status == 200;
  });
}

RawClient AgentServer::connect() const {
  return RawClient({.host = "127.0.0.1", .port = static_cast<std::uint16_t>(port)});
}

bool AgentServer::wait_for_metric(const std::string& name, double value) const {
  return wait_until([&] { return read_metric(name) == value; });
}

StandaloneDeployment::StandaloneDeployment(int agent_count, const StringList& agent_flags)
    : coordinator("allot-coordinator", {"--data", directory.get_path("store")}) {
  coordinator.start();
  for (int n = 0; n < agent_count; ++n) add_agent(agent_flags);
}

AgentServer& StandaloneDeployment::add_agent(StringList flags, const std::string& url) {
  agents.emplace_back(url.empty() ? coordinator.get_url() : url, std::move(flags)).start();
  return agents.back();
}

void upload_budget(const ApiClient& coordinator, const std::string& name, const Json& budget) {
  const ApiReply reply = coordinator.send_request("PUT", "/v1/budgets/" + name, budget.dump());
  if (reply.status != 200 && reply.status != 201) throw std::runtime_error(reply.body);
}

int AgentGroup::count_allowed_checks(int count, const std::string& query) const {
  int allowed_count = 0;
  for (int n = 0; n < count; ++n) {
    const ApiReply reply = agents[n % agents.size()].check(query);
    if (reply.status != 200 && reply.status != 429) throw std::runtime_error(reply.body);
    allowed_count += reply.status == 200 ? 1 : 0;
  }
  return allowed_count;
}

bool AgentGroup::wait_for_links() const {
  return std::ranges::all_of(agents, [](const AgentServer& agent) {
    return agent.wait_for_metric("allot_coordinator_up", 1);
  });
}

}  // namespace allot::test
