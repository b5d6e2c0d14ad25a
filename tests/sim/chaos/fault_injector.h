#pragma once

#include "tests/sim/chaos/budget_under_test.h"
#include "tests/sim/chaos/chaos.h"

namespace allot::sim {

// Schedules faults from now until `end`, when all have healed and every process is restarted. The
// references must outlive the run.
void schedule_faults(Simulation& simulation, std::deque<BudgetUnderTest>& budgets, Time end,
                     ChaosResult& result);

}  // namespace allot::sim
