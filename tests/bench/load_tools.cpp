#include "tests/bench/load_tools.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <format>

#include "tests/support/http2_frame_client.h"
#include "tests/support/temp_dir.h"

namespace allot::bench {
namespace {

using std::to_string;
using test::encode_protobuf_field;

std::string run_load_tool(const StringList& command) {
  test::CommandResult result = test::run_command(command);
  require_true(result.status == 0,
               std::format("{} exited with {}: {}", command.front(), result.status, result.output));
  return std::move(result.output);
}

double parse_number_after(const std::string& text, std::string_view label) {
  const std::size_t offset = text.find(label);
  require_true(offset != std::string::npos, std::format("no \"{}\" in: {}", label, text));
  return std::stod(text.substr(offset + label.size()));
}

// In microseconds, from lines such as "99.902% <= 1.207 milliseconds".
double parse_percentile(const std::string& report, double percent) {
  double min = std::numeric_limits<double>::infinity();
  for (const std::string& line : StringList(absl::StrSplit(report, '\n'))) {
    if (!line.contains("% <= ") || std::stod(line) < percent) continue;
    min = std::min(min, 1000 * parse_number_after(line, "<= "));
  }
  return min;
}

std::string make_grpc_request() {
  const std::string message =
      encode_protobuf_field(1, "edge") +
      encode_protobuf_field(2, encode_protobuf_field(1, encode_protobuf_field(1, "user") +
                                                            encode_protobuf_field(2, "alice")));
  return test::add_grpc_prefix(message);
}

}  // namespace

void require_true(bool condition, const std::string& error_message) {
  if (!condition) throw std::runtime_error(error_message);
}

Measurement run_wrk(int port, const HttpLoad& load, const BenchmarkLimit& limit, int seconds) {
  const std::string report =
      run_load_tool({"wrk", "-t", "1", "-c", to_string(kConnectionCount), "-d", to_string(seconds),
                     "-s", std::string(ALLOT_BENCH) + "/wrk.lua",
                     std::format("http://127.0.0.1:{}{}", port, load.target), "--",
                     to_string(load.pipeline_depth), load.body});
  const auto read = [&](std::string_view label) { return parse_number_after(report, label); };
  require_true(read(" failed ") == 0 && (read(" denied ") > 0) == limit.exceeds_limit,
               "wrk got unexpected replies: " + report);
  Measurement measurement{read("answered "), read(" duration ") / 1e6};
  // wrk's percentiles are wrong for pipelined requests.
  if (load.pipeline_depth == 1)
    measurement.latency = {read("p50 "), read("p99 "), read("p999 "), read("max ")};
  return measurement;
}

Measurement run_redis_benchmark(int port, const StringList& command, const RespLoad& load,
                                double count) {
  StringList arguments = absl::StrSplit(
      std::format("redis-benchmark -h 127.0.0.1 -p {} -c {} -P {} -r {} -n {:.0f}", port,
                  load.connection_count, load.pipeline_depth, load.key_count, count),
      ' ');
  arguments.insert(arguments.end(), command.begin(), command.end());
  static std::atomic<int> runs = 0;
  if (load.unique_keys)
    std::ranges::replace(arguments, std::string(kRandomKey),
                         std::format("{:03x}__rand_int__", ++runs));
  const std::string report = run_load_tool(arguments);
  const double command_count = std::floor(count);
  return {command_count, command_count / parse_number_after(report, "throughput summary: "),
          LatencySummary{parse_percentile(report, 50), parse_percentile(report, 99),
                         parse_percentile(report, 99.9), parse_percentile(report, 100)}};
}

double calibrate_command_count(int port, const StringList& command, const RespLoad& load,
                               int seconds) {
  for (double count = 200.0 * load.pipeline_depth;; count *= 4) {
    const Measurement trial = run_redis_benchmark(port, command, load, count);
    if (trial.seconds > 0.1) return std::floor(count / trial.seconds * seconds);
  }
}

Measurement run_h2load(int port, int seconds) {
  test::TempDir directory;
  const std::string report = run_load_tool(
      {"h2load", "-c", to_string(kConnectionCount), "-m", "16", "-D", to_string(seconds), "-d",
       directory.write_file("request", make_grpc_request()), "-H", "content-type: application/grpc",
       "-H", "te: trailers",
       std::format(
           "http://127.0.0.1:{}/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit",
           port)});
  require_true(parse_number_after(report, " succeeded, ") == 0, "h2load saw failures: " + report);
  return {parse_number_after(report, " done, "), static_cast<double>(seconds)};
}

}  // namespace allot::bench
