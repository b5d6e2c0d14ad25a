#include <gmock/gmock.h>

#include "tests/sim/chaos/chaos.h"
#include "tests/sim/check/limit_history.h"
#include "tests/sim/scenario_run.h"

namespace allot::sim {
void PrintTo(const Scenario& scenario, std::ostream* out) { *out << scenario.name; }

namespace {

using namespace std::chrono_literals;
using check::LimitKind;
using testing::IsEmpty;

class Accuracy : public testing::TestWithParam<Scenario> {};

// Whether traffic is steady, and the burst is many typical costs for each agent.
bool is_hot(const Scenario& scenario) {
  const double cost = std::max(1.0, scenario.mean_cost);
  const Tokens capacity = resolve_limit(scenario.budget, {}, "", "").capacity;
  return scenario.key_count == 1 && scenario.spike_size == 0 && scenario.off_duration == 0s &&
         capacity.to_double() >= 40 * cost * static_cast<double>(scenario.agent_count);
}

TEST_P(Accuracy, MeetsItsTargets) {
  const Scenario& scenario = GetParam();
  const ScenarioResult result = run_scenario(scenario, 1);
  const bool is_distant_or_large = scenario.round_trip > 50ms || scenario.agent_count >= 500;
  EXPECT_EQ(result.excess, 0);
  // A leased, idle permit is lost utilization, whereas an idle token is only spent later.
  const double min_ratio = scenario.budget.kind == Kind::kConcurrency ? 0.97
                           : is_distant_or_large                      ? 0.98
                                                                      : 0.99;
  EXPECT_GE(result.admitted_ratio, min_ratio);
  EXPECT_EQ(result.starved_agent_count, 0U);
  if (is_hot(scenario) || scenario.load > 100) {
    EXPECT_GE(result.local_fraction, 0.99);
  }
  if (scenario.budget.kind == Kind::kTokenBucket &&
      scenario.shift_interval + scenario.churn_interval == 0s) {
    EXPECT_LE(result.unfairness, 1.1);
  }
}

INSTANTIATE_TEST_SUITE_P(Published, Accuracy, testing::ValuesIn(read_scenarios(ALLOT_SCENARIOS)),
                         [](const auto& each) {
                           std::string name = each.param.name;
                           std::ranges::replace(name, '-', '_');
                           return name;
                         });

class Faults : public testing::TestWithParam<std::uint64_t> {};

std::size_t count_injected_fault_kinds(std::uint64_t first_seed, Topology topology) {
  std::map<std::string, int> fault_counts;
  for (std::uint64_t seed = first_seed; seed < first_seed + 100; ++seed) {
    const ChaosResult result = run_chaos(seed, topology);
    EXPECT_THAT(result.violations, IsEmpty())
        << "allot-sim --faults --seed " << seed
        << (topology == Topology::kCluster ? " --cluster" : "");
    for (const auto& [name, count] : result.fault_counts) fault_counts[name] += count;
  }
  return fault_counts.size();
}

TEST_P(Faults, ViolateNoStandaloneGuarantee) {
  EXPECT_EQ(count_injected_fault_kinds(GetParam(), Topology::kStandalone), 18U)
      << "some kind of fault was never injected";
}

TEST_P(Faults, ViolateNoClusterGuarantee) {
  EXPECT_EQ(count_injected_fault_kinds(GetParam(), Topology::kCluster), 24U)
      << "some kind of fault was never injected";
}

INSTANTIATE_TEST_SUITE_P(Seeds, Faults, testing::Values(1, 101, 201));

// A coordinator must not drop a sliding window whose samples still fix the phase of its periods.
TEST(RegressionSeeds, IdleSlidingWindowKeepsItsPhase) {
  EXPECT_THAT(run_chaos(644, Topology::kCluster).violations, IsEmpty());
}

constexpr std::string_view kOverLimit = "tokens over";

// Simulates a bug in a core or the store, by mutating its output.
struct Bug {
  const char* name;
  void (*inject)(Simulation&);
  Topology topology = Topology::kStandalone;
  std::string_view symptom = kOverLimit;
  // Where the search starts: a seed that detects the bug, if most seeds do not.
  std::uint64_t first_seed = 1;
};

void PrintTo(const Bug& bug, std::ostream* out) { *out << bug.name; }

template <class Mutator>
void mutate_leases(Simulation& simulation, Mutator mutate) {
  simulation.bug_injection.mutate_coordinator_frame = [mutate](CoordinatorFrame& frame) {
    for (Grant& grant : frame.grants) {
      if (grant.lease) mutate(*grant.lease);
    }
  };
}

template <class Mutator>
void mutate_reports(Simulation& simulation, Mutator mutate) {
  simulation.bug_injection.mutate_agent_frame = [mutate](AgentFrame& frame) {
    std::ranges::for_each(frame.reports, mutate);
  };
}

constexpr std::string_view kWrongUsage = "has a usage of";

const std::array kBugs{
    Bug{"ReceiptsAreNotStored",
        [](Simulation& simulation) { simulation.bug_injection.store_drops_receipts = true; },
        Topology::kStandalone, kWrongUsage, 25},
    Bug{"ReceiptsAreErasedEarly",
        [](Simulation& simulation) {
          simulation.bug_injection.mutate_agent_frame = [](AgentFrame& frame) {
            for (AdjustmentId& watermark : frame.watermarks) watermark.sequence += 100;
          };
        },
        Topology::kCluster, kWrongUsage},
    Bug{"RefundsAreDropped",
        [](Simulation& simulation) {
          mutate_reports(simulation, [](BucketReport& report) {
            for (Adjustment& adjustment : report.adjustments) adjustment.refunds.clear();
          });
        },
        Topology::kStandalone, kWrongUsage},
    Bug{"PeeksChangeTheTier",
        [](Simulation& simulation) {
          mutate_reports(simulation, [](BucketReport& report) {
            for (TokenRequest& request : report.token_requests) {
              if (report.tier == "fast") request.mode = TokenRequest::Mode::kDebit;
            }
          });
        },
        Topology::kStandalone, kWrongUsage},
    Bug{"CapacityIsDuplicated",
        [](Simulation& simulation) {
          mutate_leases(simulation, [](Lease& lease) {
            lease.increment.tokens = lease.limit.to_scaled(lease.increment.capacity);
          });
        }},
    Bug{"RateIsDuplicated",
        [](Simulation& simulation) {
          mutate_leases(simulation, [](Lease& lease) {
            lease.increment.rate = lease.increment.rate * 3 / 2;
            lease.max_leased_rate = kFullRate;
          });
        }},
    Bug{"LeasesOutliveTheirTtl",
        [](Simulation& simulation) {
          mutate_leases(simulation, [](Lease& lease) { lease.duration += 3s; });
        }},
    Bug{"FallbackIsTheFullLimit",
        [](Simulation& simulation) {
          mutate_leases(simulation, [](Lease& lease) { lease.fallback_fraction = kFullRate; });
        },
        Topology::kStandalone, kOverLimit, 100},
    Bug{"SpentTokensAreReleased",
        [](Simulation& simulation) {
          mutate_reports(simulation, [](BucketReport& report) {
            report.released_tokens += kCanonicalScale.to_scaled(Tokens(1));
          });
        }},
    Bug{"ClocksDriftTooFar",
        [](Simulation& simulation) {
          for (SimAgent& agent : simulation.agents) agent.drift_ppm = 50'000;
        }},
    Bug{"BucketsAreNotStored",
        [](Simulation& simulation) { simulation.bug_injection.store_drops_buckets = true; }},
    Bug{"TakeoverWaitsForNoAgent",
        [](Simulation& simulation) { simulation.bug_injection.store_drops_agents = true; },
        Topology::kStandalone, kOverLimit, 426},
    Bug{"OwnerOutlivesItsSession",
        [](Simulation& simulation) { simulation.bug_injection.deadline_error = 3s; },
        Topology::kCluster, kOverLimit, 329},
    Bug{"NewOwnersClockIsAhead",
        [](Simulation& simulation) { simulation.bug_injection.clock_skew = 10s; },
        Topology::kCluster},
    Bug{"BucketsAreNotHandedOver",
        [](Simulation& simulation) { simulation.bug_injection.store_drops_buckets = true; },
        Topology::kCluster},
    Bug{"AgentsAreNotHandedOver",
        [](Simulation& simulation) { simulation.bug_injection.store_drops_agents = true; },
        Topology::kCluster, kOverLimit, 1336},
};

class InjectedBug : public testing::TestWithParam<Bug> {};

TEST_P(InjectedBug, IsDetected) {
  const auto has_symptom = [](const std::string& violation) {
    return violation.contains(GetParam().symptom);
  };
  constexpr std::uint64_t kMaxSeed = 6000;
  std::uint64_t seed = GetParam().first_seed;
  while (seed < kMaxSeed &&
         std::ranges::none_of(run_chaos(seed, GetParam().topology, GetParam().inject).violations,
                              has_symptom))
    ++seed;
  ASSERT_LT(seed, kMaxSeed);
  EXPECT_THAT(run_chaos(seed, GetParam().topology).violations, IsEmpty())
      << "seed " << seed << " also fails without the injected bug";
  RecordProperty("seed", std::to_string(seed));
}

INSTANTIATE_TEST_SUITE_P(Checker, InjectedBug, testing::ValuesIn(kBugs),
                         [](const auto& each) { return each.param.name; });

check::LimitHistory make_history(LimitKind kind) {
  return {.kind = kind, .period = 1s, .intervals = {{.limit = 10, .burst = 10}}};
}

TEST(Checker, FindsMaxExcessOfEachKind) {
  EXPECT_EQ(compute_excess(make_history(LimitKind::kTokenBucket),
                           {{0s, 0s, 1}, {5s, 5s, 10}, {5500ms, 5500ms, 5}}),
            0);
  EXPECT_EQ(compute_excess(make_history(LimitKind::kTokenBucket),
                           {{0s, 0s, 1}, {5s, 5s, 10}, {5500ms, 5500ms, 7}}),
            2);
  EXPECT_EQ(compute_excess(make_history(LimitKind::kFixedWindow),
                           {{999ms, 999ms, 10}, {1s, 1s, 10}, {1999ms, 1999ms, 1}}),
            1);
  EXPECT_EQ(
      compute_excess(make_history(LimitKind::kSlidingWindow), {{0s, 0s, 10}, {1500ms, 1500ms, 8}}),
      3);
  EXPECT_EQ(compute_excess(make_history(LimitKind::kSlidingLog),
                           {{0s, 0s, 10}, {1s, 1s, 10}, {1999ms, 1999ms, 4}}),
            4);
  EXPECT_EQ(compute_excess(make_history(LimitKind::kConcurrency),
                           {{0s, 0s, 10, 1s}, {1s, 1s, 10, 3s}, {2s, 2s, 5, 3s}}),
            5);
}

TEST(Checker, SlidingWindowOfUnknownPhaseMustFitOnePhase) {
  const auto make_even_admissions = [](Duration interval) {
    std::vector<check::Admission> admissions;
    for (Duration time = 10s; time < 15s; time += interval) admissions.push_back({time, time, 1});
    return admissions;
  };
  const check::LimitHistory history = make_history(LimitKind::kSlidingWindow);
  EXPECT_EQ(compute_unaligned_excess(history, make_even_admissions(100ms)), 0);
  EXPECT_GT(compute_unaligned_excess(history, make_even_admissions(80ms)), 0);
  EXPECT_EQ(compute_unaligned_excess(history, {{10s, 10s, 10}, {10550ms, 10550ms, 5}}), 0);
}

TEST(Checker, CountsCheckAnywhereBetweenArrivalAndDecision) {
  EXPECT_EQ(compute_excess(make_history(LimitKind::kTokenBucket), {{0s, 0s, 10}, {0s, 500ms, 5}}),
            0);
  EXPECT_EQ(compute_excess(make_history(LimitKind::kTokenBucket), {{0s, 0s, 10}, {0s, 500ms, 6}}),
            1);
}

TEST(Simulator, IsReproducibleFromASeed) {
  const auto compute_trace_hash = [](std::uint64_t seed) {
    TraceHash hash;
    run_chaos(seed, Topology::kCluster,
              [&](Simulation& simulation) { simulation.events.trace_hash = &hash; });
    return hash.get();
  };
  EXPECT_EQ(compute_trace_hash(7), compute_trace_hash(7));
  EXPECT_NE(compute_trace_hash(7), compute_trace_hash(8));
}

}  // namespace
}  // namespace allot::sim
