#pragma once

#include "tests/bench/result_table.h"
#include "tests/support/process.h"

// Wrappers of the standard load tools, for a loopback port. Each throws if a request fails.
namespace allot::bench {

using test::StringList;

inline constexpr int kConnectionCount = 50;

// The token bucket of each key, in Allot and in the baseline servers. The burst equals `limit`.
struct BenchmarkLimit {
  std::int64_t limit = 0;
  std::int64_t period_seconds = 1;
  bool exceeds_limit = false;  // If false, no check may be denied.
};

struct HttpLoad {
  std::string target;
  int pipeline_depth = 1;
  std::string body;
};
Measurement run_wrk(int port, const HttpLoad& load, const BenchmarkLimit& limit, int seconds);

// redis-benchmark replaces this argument with a random 15-byte key.
inline constexpr const char* kRandomKey = "key__rand_int__";
struct RespLoad {
  int key_count = 1;
  int pipeline_depth = 32;
  int connection_count = kConnectionCount;
  // Avoids the keys of earlier loads. Two runs of redis-benchmark often draw the same numbers.
  bool unique_keys = false;
};
inline constexpr BenchmarkLimit kHourlyLimit{.limit = 500, .period_seconds = 3600};
inline constexpr RespLoad kColdKeyLoad{.key_count = 10'000'000};
Measurement run_redis_benchmark(int port, const StringList& command, const RespLoad& load,
                                double count);
// Warms up, and returns how many commands take about `seconds`. redis-benchmark has no time limit.
double calibrate_command_count(int port, const StringList& command, const RespLoad& load,
                               int seconds);

// Envoy's ShouldRateLimit in the domain "edge", with the descriptor user=alice, 16 streams deep.
Measurement run_h2load(int port, int seconds);

// Throws std::runtime_error with `error_message` unless `condition` is true.
void require_true(bool condition, const std::string& error_message);

}  // namespace allot::bench
