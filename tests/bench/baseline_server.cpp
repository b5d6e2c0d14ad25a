#include "tests/bench/baseline_server.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include "tests/bench/system_resources.h"
#include "tests/support/raw_client.h"

namespace allot::bench {
namespace {

using std::to_string;

std::string read_peer_file(const std::string& name) {
  return test::read_file(ALLOT_BENCH "/peers/" + name);
}

bool is_listening(int port) {
  const test::RawClient probe({.host = "127.0.0.1", .port = static_cast<std::uint16_t>(port)});
  return true;
}

}  // namespace

BaselineServer::BaselineServer(Kind kind, const BenchmarkLimit& limit) : limit_(limit) {
  const ScopedServerAffinity pinned;
  const StringList command = build_command_line(kind);
  process_.emplace(command, directory_.get_path("log"));
  const bool started =
      test::wait_until([&] { return !process_->is_running() || is_listening(port_); });
  require_true(started && process_->is_running(),
               command.front() + " did not start: " + test::read_file(directory_.get_path("log")));
}

StringList BaselineServer::build_command_line(Kind kind) {
  using enum Kind;
  if (kind == kNginx) {
    return {"nginx", "-e", "stderr", "-p", directory_.get_path(), "-c", write_config("nginx.conf")};
  }
  if (kind == kHaproxy) return {"haproxy", "-db", "-f", write_config("haproxy.cfg")};
  if (kind == kEmptyGrpc) return {ALLOT_EMPTY_GRPC, "127.0.0.1:" + to_string(port_)};
  return {"redis-server",
          "--bind",
          "127.0.0.1",
          "--port",
          to_string(port_),
          "--dir",
          directory_.get_path(),
          "--save",
          "",
          "--appendonly",
          kind == kRedisAppendOnly ? "yes" : "no"};
}

std::string BaselineServer::write_config(const std::string& file) {
  return directory_.write_file(
      file, absl::StrReplaceAll(read_peer_file(file), {{"@PORT@", to_string(port_)},
                                                       {"@LIMIT@", to_string(limit_.limit)}}));
}

Measurement BaselineServer::measure_load(const std::function<Measurement()>& load) const {
  const double before = read_cpu_seconds(get_pid());
  Measurement measurement = load();
  measurement.cpu_seconds = read_cpu_seconds(get_pid()) - before;
  return measurement;
}

std::string BaselineServer::run_command(const StringList& command) const {
  StringList arguments{"redis-cli", "-h", "127.0.0.1", "-p", to_string(port_)};
  arguments.insert(arguments.end(), command.begin(), command.end());
  return std::string(absl::StripAsciiWhitespace(test::run_command(arguments).output));
}

StringList BaselineServer::load_check_script() const {
  const std::int64_t us_per_token = limit_.period_seconds * 1'000'000 / limit_.limit;
  StringList command{"EVALSHA",
                     run_command({"SCRIPT", "LOAD", read_peer_file("bucket.lua")}),
                     "1",
                     kRandomKey,
                     to_string(us_per_token),
                     to_string(limit_.limit),
                     "1"};
  const std::string reply = run_command(command);
  require_true(reply == "1\n" + to_string(limit_.limit - 1) + "\n0",
               "Redis's script returned " + reply);
  return command;
}

}  // namespace allot::bench
