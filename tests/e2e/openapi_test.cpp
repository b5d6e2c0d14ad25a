#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <gmock/gmock.h>

#include <set>

#include "coordinator/api/router.h"
#include "coordinator/runtime/standalone_runtime.h"
#include "coordinator/store/sqlite/sqlite_store.h"
#include "tests/support/standalone_deployment.h"

namespace allot::test {
namespace {

using NameSet = std::set<std::string>;
// The query parameters of each "METHOD path".
using Operations = std::map<std::string, NameSet>;

Operations list_documented_operations(const Json& document) {
  Operations operations;
  for (const auto& [path, item] : document.at("paths").items()) {
    for (const auto& [method, operation] : item.items()) {
      if (method == "parameters") continue;
      NameSet& names = operations[absl::AsciiStrToUpper(method) + ' ' + path];
      for (const Json& parameter : operation.value("parameters", Json::array())) {
        if (parameter.value("in", "") == "query") names.insert(parameter.at("name"));
      }
    }
  }
  return operations;
}

Operations list_routed_operations() {
  const TempDir directory;
  net::Loop loop;
  coordinator::StandaloneRuntime runtime(
      loop, open_sqlite_store(directory.get_path(), coordinator::BootInfo::read_current()));
  coordinator::LinkServer links(loop, runtime);
  const coordinator::api::Authorizer authorizer({}, false);
  const coordinator::api::Router router(loop, runtime, links, authorizer);
  Operations operations;
  for (const auto& route : router.get_routes()) {
    NameSet& names = operations[std::string(route.method) + ' ' + std::string(route.path)];
    for (const std::string_view name : route.parameter_names) names.emplace(name);
    names.erase("");
  }
  return operations;
}

// Expects every field of `reply` to be in the schema `name`, and every required field in `reply`.
void expect_matches_schema(const Json& reply, const Json& document, const char* name) {
  const Json& schema = document.at("components").at("schemas").at(name);
  for (const auto& field : reply.items()) {
    EXPECT_TRUE(schema.at("properties").contains(field.key())) << name << " lacks " << field.key();
  }
  for (const Json& field : schema.at("required")) EXPECT_TRUE(reply.contains(field)) << field;
}

TEST(OpenApiTest, DescribesTheCoordinator) {
  StandaloneDeployment fleet(1);
  const Server& server = fleet.coordinator;
  const Json document = server.get("/openapi.json").parse_json();
  EXPECT_EQ(list_documented_operations(document), list_routed_operations());

  const Json result =
      server.send_request("POST", "/v1/apply", "budgets: {api: {limit: 1}}").parse_json();
  expect_matches_schema(result, document, "Outcome");
  expect_matches_schema(result.at("budgets").at(0), document, "Difference");
  expect_matches_schema(server.get("/v1/budgets/api").parse_json(), document, "Budget");
  expect_matches_schema(server.get("/v1/budgets/api/usage").parse_json(), document, "Usage");
  expect_matches_schema(server.get("/v1/overview").parse_json(), document, "Overview");
  expect_matches_schema(server.get("/v1/coordinators").parse_json(), document, "Coordinators");
  fleet.put_budget("keyed", {{"limit", 1}, {"per_key", true}});
  expect_matches_schema(server.get("/v1/budgets/keyed/usage").parse_json(), document, "Busiest");
  fleet.put_budget("edge", Json::parse(R"({"limit": 1,
      "envoy": {"domain": "d", "descriptor": [{"key": "k"}], "charge_denied": false}})"));
  const Json envoy = server.get("/v1/budgets/edge").parse_json().at("envoy");
  const Json& properties =
      document.at("/components/schemas/Budget/properties/envoy/properties"_json_pointer);
  EXPECT_EQ(envoy.size(), properties.size());
  for (const auto& field : envoy.items())
    EXPECT_TRUE(properties.contains(field.key())) << field.key();
  expect_matches_schema(server.get("/v1/agents").parse_json().at("agents").at(0), document,
                        "Agent");
}

TEST(OpenApiTest, DescribesTheAgent) {
  StandaloneDeployment fleet(1);
  fleet.put_budget("api", {{"limit", 1}, {"per", "1d"}});
  const AgentServer& agent = fleet.agents.front();
  const Json document = agent.get("/openapi.json").parse_json();
  expect_matches_schema(agent.check("budget=api&reserve=true").parse_json(), document, "Decision");
  expect_matches_schema(agent.check("budget=api").parse_json(), document, "Decision");

  static constexpr const char* kUnknown = "not a field";
  ASSERT_THAT(agent.check("nonsense=1").body, testing::HasSubstr(kUnknown));
  const Operations operations = list_documented_operations(document);
  for (const std::string& name : operations.at("GET /v1/check")) {
    EXPECT_THAT(agent.check(name + "=1").body, testing::Not(testing::HasSubstr(kUnknown))) << name;
  }
  NameSet paths;
  for (const auto& item : document.at("paths").items()) {
    paths.insert(item.key());
    const std::string target = absl::StrReplaceAll(item.key(), {{"{budgets}", "api"}});
    for (const std::string method : {"GET", "POST", "PUT", "DELETE"}) {
      const int status = agent.send_request(method, target).status;
      const bool any_method = item.key().starts_with("/v1/gate/");
      EXPECT_NE(status, 404) << target;
      EXPECT_EQ(status != 405, any_method || operations.contains(method + ' ' + item.key()))
          << method << target;
    }
  }
  // The agent's 404 ends with a list of all that it serves.
  const std::string detail = agent.get("/nothing").parse_json().at("detail");
  const NameSet served = absl::StrSplit(detail.substr(detail.rfind("serves ") + 7), ", ");
  EXPECT_EQ(paths, served);
}

}  // namespace
}  // namespace allot::test
