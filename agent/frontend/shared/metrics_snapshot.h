#pragma once

#include "agent/core/agent.h"

namespace allot::agent::api {

// Copies the counters of `core`, and returns a function that renders them in Prometheus's format.
// Rendering is slow, so it should run after the core's lock is released.
std::move_only_function<std::string() const> snapshot_metrics(const Agent& core);

}  // namespace allot::agent::api
