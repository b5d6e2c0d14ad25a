#pragma once

#include "tests/bench/load_tools.h"
#include "tests/bench/system_resources.h"
#include "tests/support/standalone_deployment.h"
#include "tests/support/tcp_proxy.h"

namespace allot::bench {

// A TcpProxy with this poll interval gives a round trip of about 1 ms.
inline constexpr std::chrono::microseconds kOneWayDelay(450);

test::Json make_budget_json(const BenchmarkLimit& limit);
// A coordinator with no agent yet, on the servers' core.
std::unique_ptr<test::StandaloneDeployment> start_coordinator();
// A budget with overrides for keys that no load uses.
test::Json make_budget_with_overrides(const BenchmarkLimit& limit, int count);
// Returns the path of a file with these budgets, by name.
std::string write_budgets_file(test::StandaloneDeployment& fleet, const test::Json& budgets);
void apply_budgets_file(const test::StandaloneDeployment& fleet, const std::string& file);

// A coordinator and an agent with every frontend enabled, pinned to the server core. The per-key
// budget "api" has `limit`.
class SystemUnderTest {
 public:
  struct Options {
    bool with_network_delay = false;  // Puts a TcpProxy on the agent's link.
    int extra_budget_count = 0;
    int override_count = 0;  // Of "api", for keys that no load uses.
  };
  explicit SystemUnderTest(const BenchmarkLimit& limit) : SystemUnderTest(limit, Options()) {}
  SystemUnderTest(const BenchmarkLimit& limit, const Options& options);

  // Returns the result of `load`, with the CPU time of both processes added. Throws unless the
  // agent's metrics show that the decisions were made, were correct and were not degraded.
  Measurement measure_load(const std::function<Measurement()>& load);
  // Measures CHECK for about `seconds`.
  Measurement measure_resp(const RespLoad& load, int seconds);
  [[nodiscard]] static StringList get_check_command() { return {"CHECK", "api", kRandomKey}; }

  test::Server& get_coordinator() { return deployment_->coordinator; }
  test::AgentServer& get_agent() { return deployment_->agents.front(); }
  test::StandaloneDeployment& get_deployment() { return *deployment_; }
  // From launching the agent until /readyz gave 200.
  [[nodiscard]] double get_startup_seconds() const { return startup_seconds_; }

  const int resp_port = test::allocate_port();
  const int envoy_port = test::allocate_port();

 private:
  void add_budgets(const Options& options);
  double read_decision_count(const std::string& result);
  void verify_decisions(const Measurement& measurement);

  BenchmarkLimit limit_;
  Stopwatch uptime_;
  double startup_seconds_ = 0;
  std::optional<test::TcpProxy> proxy_;
  std::unique_ptr<test::StandaloneDeployment> deployment_ = start_coordinator();
};

}  // namespace allot::bench
