#pragma once

#include "tests/bench/result_table.h"

// Each benchmark starts its own servers, and runs each load for about `seconds`. It throws if a
// decision was wrong.
namespace allot::bench {

// The frontends, compared with baseline servers.
ResultRows benchmark_http(int seconds);
ResultRows benchmark_pipelining(int seconds);
ResultRows benchmark_overrides(int seconds);
ResultRows benchmark_denials(int seconds);
ResultRows benchmark_resp(int seconds);
ResultRows benchmark_cold_keys(int seconds);
ResultRows benchmark_hourly_limit(int seconds);
ResultRows benchmark_envoy(int seconds);
ResultRows benchmark_latency(int seconds);

// Three coordinators on etcd. benchmark_failover() ignores `seconds`.
ResultRows benchmark_cluster(int seconds);
ResultRows benchmark_failover(int seconds);

// The in-process library.
ResultRows benchmark_library(int seconds);

// Resource usage and scale. These fill tables or wait, so they run longer than `seconds`.
ResultRows benchmark_memory(int seconds);
ResultRows benchmark_stalls(int seconds);
ResultRows benchmark_idle(int seconds);
ResultRows benchmark_scale(int seconds);

}  // namespace allot::bench
