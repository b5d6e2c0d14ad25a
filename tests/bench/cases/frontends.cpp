#include "tests/bench/baseline_server.h"
#include "tests/bench/cases/cases.h"
#include "tests/bench/system_under_test.h"

namespace allot::bench {
namespace {

using enum BaselineServer::Kind;

constexpr BenchmarkLimit kOneHotKeyLimit{.limit = 10'000'000};
constexpr BenchmarkLimit kHotKeysLimit{
    .limit = 1'000'000};  // The maximum for the Redis script's microsecond resolution.
constexpr BenchmarkLimit kExceededLimit{.limit = 1000, .exceeds_limit = true};
constexpr BenchmarkLimit kColdKeyLimit{.limit = 100};
constexpr RespLoad kOneConnection{.pipeline_depth = 1, .connection_count = 1};
constexpr const char* kQuery = "/v1/check?budget=api&key=alice";
constexpr const char* kRedisName = "Redis + Lua";

Measurement measure_allot_http(const BenchmarkLimit& limit, const HttpLoad& load, int seconds) {
  SystemUnderTest allot(limit);
  return allot.measure_load([&] { return run_wrk(allot.get_agent().port, load, limit, seconds); });
}

Measurement measure_pipelined(SystemUnderTest& allot, const std::string& target, int seconds) {
  return allot.measure_load(
      [&] { return run_wrk(allot.get_agent().port, {target, 16}, kOneHotKeyLimit, seconds); });
}

// No ticket is settled, so each expires.
Measurement measure_concurrency_http(int seconds) {
  SystemUnderTest allot(kOneHotKeyLimit);
  allot.get_deployment().put_budget(
      "held", {{"kind", "concurrency"}, {"limit", kOneHotKeyLimit.limit}, {"per_key", true}});
  return measure_pipelined(allot, "/v1/check?budget=held&key=alice&hold_ms=10", seconds);
}

struct StartAndLoad {
  double start_ms = 0;
  Measurement load;
};

StartAndLoad measure_start_and_load(int count, int seconds) {
  SystemUnderTest allot(kOneHotKeyLimit, {.override_count = count});
  return {1000 * allot.get_startup_seconds(), measure_pipelined(allot, kQuery, seconds)};
}

Measurement measure_baseline_http(BaselineServer::Kind kind, const BenchmarkLimit& limit, int depth,
                                  int seconds) {
  const BaselineServer baseline(kind, limit);
  return baseline.measure_load(
      [&] { return run_wrk(baseline.get_port(), {kQuery, depth}, limit, seconds); });
}

Measurement measure_redis(const BaselineServer& redis, int port, const RespLoad& load,
                          int seconds) {
  const StringList command = redis.load_check_script();
  const double count = calibrate_command_count(port, command, load, seconds);
  return redis.measure_load([&] { return run_redis_benchmark(port, command, load, count); });
}

Measurement measure_redis_resp(BaselineServer::Kind kind, const BenchmarkLimit& limit,
                               const RespLoad& load, int seconds) {
  const BaselineServer redis(kind, limit);
  return measure_redis(redis, redis.get_port(), load, seconds);
}

Measurement measure_delayed_redis(int seconds) {
  const BaselineServer redis(kRedis, kHotKeysLimit);
  const test::TcpProxy proxy(redis.get_port(), kOneWayDelay);
  return measure_redis(redis, proxy.get_port(), kOneConnection, seconds);
}

ResultRow make_resp_row(std::string label, const BenchmarkLimit& limit, const RespLoad& load,
                        int seconds, PerformanceTarget target,
                        BaselineServer::Kind baseline = kRedis) {
  const Measurement measurement = SystemUnderTest(limit).measure_resp(load, seconds);
  return make_cpu_row(std::move(label), measurement,
                      baseline == kRedis ? kRedisName : "Redis + Lua, appendonly",
                      measure_redis_resp(baseline, limit, load, seconds), target);
}

ResultRow make_p99_row(std::string label, const Measurement& measurement,
                       const Measurement& baseline_measurement, PerformanceTarget target) {
  return {std::move(label), measurement.latency->p99,          "µs p99",   target,
          kRedisName,       baseline_measurement.latency->p99, measurement};
}

}  // namespace

ResultRows benchmark_http(int seconds) {
  const Measurement check = measure_allot_http(kOneHotKeyLimit, {kQuery}, seconds);
  const Measurement nginx = measure_baseline_http(kNginx, kOneHotKeyLimit, 1, seconds);
  const Measurement gate = measure_allot_http(kOneHotKeyLimit, {"/v1/gate/api"}, seconds);
  const std::string label = "HTTP check, hot bucket";
  return {make_cpu_row(label, check, "nginx", nginx, make_speedup_target(1)),
          make_cpu_row(label, check, "HAProxy",
                       measure_baseline_http(kHaproxy, kOneHotKeyLimit, 1, seconds)),
          make_cpu_row(label, check, kRedisName,
                       measure_redis_resp(kRedis, kHotKeysLimit, {.pipeline_depth = 1}, seconds),
                       make_speedup_target(2)),
          make_cpu_row("HTTP gate, hot bucket", gate, "nginx", nginx, make_speedup_target(1))};
}

ResultRows benchmark_pipelining(int seconds) {
  const Measurement query = measure_allot_http(kOneHotKeyLimit, {kQuery, 16}, seconds);
  const Measurement json = measure_allot_http(
      kOneHotKeyLimit, {"/v1/check", 16, R"({"budget":"api","key":"alice"})"}, seconds);
  return {
      make_cpu_row("HTTP, 16 deep", query, "nginx",
                   measure_baseline_http(kNginx, kOneHotKeyLimit, 16, seconds),
                   make_speedup_target(8)),
      make_cpu_row("HTTP with a JSON body, 16 deep", json, "a query", query, make_ratio_target(2)),
      make_cpu_row("HTTP, `concurrency`, 16 deep", measure_concurrency_http(seconds),
                   "token bucket", query, make_ratio_target(2))};
}

ResultRows benchmark_overrides(int seconds) {
  const StartAndLoad none = measure_start_and_load(0, seconds);
  const StartAndLoad many = measure_start_and_load(100'000, seconds);
  return {{"100,000 overrides: an agent's start", many.start_ms, "ms", {}, "none", none.start_ms},
          make_cpu_row("100,000 overrides: HTTP, 16 deep", many.load, "none", none.load)};
}

ResultRows benchmark_denials(int seconds) {
  return {make_cpu_row("HTTP denials, 16 deep",
                       measure_allot_http(kExceededLimit, {kQuery, 16}, seconds), "nginx",
                       measure_baseline_http(kNginx, kExceededLimit, 16, seconds))};
}

ResultRows benchmark_resp(int seconds) {
  return {make_resp_row("RESP, 100 hot keys, 32 deep", kHotKeysLimit, {.key_count = 100}, seconds,
                        make_speedup_target(10))};
}

ResultRows benchmark_cold_keys(int seconds) {
  return {make_resp_row("RESP, keys from 10 million, 32 deep", kColdKeyLimit, kColdKeyLoad, seconds,
                        make_speedup_target(2)),
          make_resp_row("RESP, keys from 10 million, unpipelined", kColdKeyLimit,
                        {kColdKeyLoad.key_count, 1}, seconds, {})};
}

ResultRows benchmark_hourly_limit(int seconds) {
  return {make_resp_row("RESP, keys from 10 million, hourly budget, 32 deep", kHourlyLimit,
                        kColdKeyLoad, seconds, make_speedup_target(2), kRedisAppendOnly)};
}

ResultRows benchmark_envoy(int seconds) {
  SystemUnderTest allot(kOneHotKeyLimit);
  const Measurement measurement =
      allot.measure_load([&] { return run_h2load(allot.envoy_port, seconds); });
  const BaselineServer grpc(kEmptyGrpc, {});
  return {make_cpu_row("Envoy gRPC, 16 streams a connection", measurement, "empty grpc++",
                       grpc.measure_load([&] { return run_h2load(grpc.get_port(), seconds); }),
                       make_speedup_target(5))};
}

ResultRows benchmark_latency(int seconds) {
  const Measurement local = SystemUnderTest(kHotKeysLimit).measure_resp(kOneConnection, seconds);
  const Measurement delayed = SystemUnderTest(kHotKeysLimit, {.with_network_delay = true})
                                  .measure_resp(kOneConnection, seconds);
  return {make_p99_row("One connection, hot bucket", local,
                       measure_redis_resp(kRedis, kHotKeysLimit, kOneConnection, seconds),
                       make_speedup_target(1)),
          make_p99_row("One connection, 1 ms between hosts", delayed,
                       measure_delayed_redis(seconds), make_speedup_target(10))};
}

}  // namespace allot::bench
