#pragma once

#include "tests/bench/load_tools.h"
#include "tests/support/api_client.h"
#include "tests/support/temp_dir.h"

namespace allot::bench {

// A third-party limiter for comparison, pinned to the server core. Its configs are in peers/.
class BaselineServer {
 public:
  enum class Kind : std::uint8_t { kNginx, kHaproxy, kRedis, kRedisAppendOnly, kEmptyGrpc };

  // Waits until the server listens.
  BaselineServer(Kind kind, const BenchmarkLimit& limit);

  // Returns the result of `load`, with this server's CPU time added.
  Measurement measure_load(const std::function<Measurement()>& load) const;
  // For Redis: loads the script, and returns the command that checks kRandomKey.
  [[nodiscard]] StringList load_check_script() const;
  // For Redis.
  [[nodiscard]] std::string run_command(const StringList& command) const;

  [[nodiscard]] int get_port() const { return port_; }
  [[nodiscard]] pid_t get_pid() const { return process_->get_pid(); }

 private:
  StringList build_command_line(Kind kind);
  std::string write_config(const std::string& file);

  BenchmarkLimit limit_;
  int port_ = test::allocate_port();
  test::TempDir directory_;
  std::optional<test::Process> process_;
};

}  // namespace allot::bench
