#include <deque>

#include "agent/core/agent.h"
#include "common/budget/budgets_file.h"
#include "common/wire/codec.h"
#include "coordinator/core/coordinator.h"
#include "tests/fuzz/fuzz_target.h"
#include "tests/fuzz/script.h"

// Feeds a script of frames to each core. The seeds are recorded sessions between the two cores.
namespace allot::fuzz {
namespace {

using namespace std::chrono_literals;

constexpr Time kLinkStartTime(1000h);
constexpr Duration kWallOffset = std::chrono::years(56);

const std::vector<BudgetDefinition>& get_sample_budgets() {
  static const auto parsed = parse_budgets_file(kSampleBudgets, "samples");
  return parsed;
}

// The base of both harnesses. `In` is the type of the frames that it receives.
template <class In>
class LinkHarness {
 public:
  std::deque<std::string> sent;
  int received_frame_count = 0;

 protected:
  // Returns null if the codec rejects `bytes`.
  const In* decode(std::string_view bytes) {
    try {
      codec_.decode(bytes, received_frame_);
    } catch (const InvalidFrameError&) {
      return nullptr;
    }
    ++received_frame_count;
    return &received_frame_;
  }

  // Throws if the peer's codec would reject `frame`.
  template <class Out>
  void send(const Out& frame) {
    Out read_back;
    codec_.decode(sent.emplace_back(codec_.encode(frame)), read_back);
  }

  Time now = kLinkStartTime;

 private:
  Codec codec_;
  In received_frame_;
};

// The low two bits of an action select the link. The other bits may close it or update a budget.
class CoordinatorHarness : public LinkHarness<AgentFrame> {
 public:
  CoordinatorHarness() {
    std::vector<coordinator::CatalogOperation> operations;
    for (const auto& [budget, overrides] : get_sample_budgets()) {
      operations.emplace_back(coordinator::PutBudget{budget});
      for (const auto& [key, limit_spec] : overrides) {
        operations.emplace_back(OverrideDelta{budget.name, key, limit_spec});
      }
    }
    core_.propose_update(std::move(operations), now);
    flush_frames();
  }

  void run_step(const ScriptStep& step) {
    now += step.get_delay();
    core_.set_wall_clock({now, kWallOffset});
    core_.tick(now);
    const std::size_t link = step.action % links_.size();
    run_action(step.action / links_.size(), link);
    flush_frames();
    if (step.frame.empty()) return;
    const AgentFrame* frame = decode(step.frame);
    frame != nullptr ? core_.handle_frame(links_[link], *frame, now) : disconnect(link);
    flush_frames();
  }

 private:
  void run_action(std::size_t action, std::size_t link) {
    Budget budget = get_sample_budgets()[action / 4 % get_sample_budgets().size()].budget;
    budget.limit = budget.limit / 2;
    if (action % 4 == 1) disconnect(link);
    if (action % 4 == 2) core_.propose_update({coordinator::PutBudget{budget}}, now);
    if (action % 4 == 3) core_.propose_update({coordinator::ResetBuckets{budget.name}}, now);
  }

  void disconnect(std::size_t link) {
    core_.handle_disconnect(links_[link]);
    links_[link] += links_.size();
  }

  void flush_frames() {
    while (core_.take_write_batch(now)) core_.complete_commit(true, now);
    std::vector<coordinator::LinkId> failed;
    core_.flush_frames([&](coordinator::LinkId link, const CoordinatorFrame& frame) {
      send(frame);
      if (!frame.error.empty()) failed.push_back(link);
    });
    for (const coordinator::LinkId link : failed) disconnect((link - 1) % links_.size());
  }

  coordinator::Coordinator core_{{}, 7, {kLinkStartTime, kWallOffset}};
  std::array<coordinator::LinkId, 4> links_{1, 2, 3, 4};
};

// The low four bits of an action select the budget, and the next three the Action.
class AgentHarness : public LinkHarness<CoordinatorFrame>, private agent::DecisionListener {
 public:
  enum Action : std::uint8_t {
    kIdle,
    kFlood,
    kReserve,
    kSettle,
    kWait,
    kPair,
    kCharge,
    kReconnect
  };

  AgentHarness() { core_.handle_connect(agent::kCatalogLink, now); }

  void run_step(const ScriptStep& step) {
    now += step.get_delay();
    core_.tick(now);
    run_action(step.action / 16 % 8,
               get_sample_budgets()[step.action % 16 % get_sample_budgets().size()].budget.name);
    flush_frames();
    if (step.frame.empty()) return;
    const CoordinatorFrame* frame = decode(step.frame);
    frame != nullptr ? core_.handle_frame(agent::kCatalogLink, *frame, now) : reconnect();
    flush_frames();
  }

 private:
  void run_action(int action, std::string_view budget) {
    const std::array<agent::CheckItem, 2> items{{{budget, "k"}, {"api", "k", "pro", Tokens(900)}}};
    const auto first = std::span(items).first(1);
    const agent::ActualCost refund{.cost = Tokens(0)};
    for (int n = 0; action == kFlood && n < 30; ++n) check({first});
    if (action == kReserve) check({.items = first, .reserve = true});
    if (action == kSettle && ticket_) core_.settle(*ticket_, {&refund, 1}, now);
    if (action == kWait) check({.items = first, .max_wait = 1s});
    if (action == kPair) check({items});
    if (action == kCharge) core_.charge({budget, "k", "", Tokens(40)}, "", now);
    if (action == kReconnect) reconnect();
  }

  void check(const agent::Check& check) {
    agent::Decision decision;
    if (core_.check(check, ++request_id_, now, decision)) handle_decision(request_id_, decision);
  }

  void handle_decision(agent::RequestId /*caller*/, const agent::Decision& decision) override {
    if (decision.error != agent::CheckError::kNone) return;
    require_true(decision.items.at(decision.primary_item_index).remaining >= Tokens(),
                 "nothing is negative");
    if (decision.ticket) ticket_ = decision.ticket;
  }

  void reconnect() {
    core_.handle_disconnect(agent::kCatalogLink, now);
    core_.handle_connect(agent::kCatalogLink, now);
  }

  void flush_frames() {
    if (!core_.get_link_error(agent::kCatalogLink).empty()) reconnect();
    core_.flush(agent::kCatalogLink, now, [this](const AgentFrame& frame) { send(frame); });
  }

  agent::Agent core_{{.incarnation = 9, .name = "a", .version = "1"}, *this, kLinkStartTime};
  agent::RequestId request_id_ = 0;
  std::optional<agent::Ticket> ticket_;
};

struct LinkRecorder {
  // Runs `action` on the agent, and then exchanges frames until neither side has any to send.
  void run_turn(std::uint8_t delay_selector, int action) {
    run_step(agent, coordinator_frames, {delay_selector, static_cast<std::uint8_t>(action)});
    if (delay_selector != 0) run_step(coordinator, agent_frames, {delay_selector});
    while (!agent.sent.empty() || !coordinator.sent.empty()) {
      for (auto& frame : std::exchange(agent.sent, {}))
        run_step(coordinator, agent_frames, {0, 0, frame});
      for (auto& frame : std::exchange(coordinator.sent, {}))
        run_step(agent, coordinator_frames, {0, 0, frame});
    }
  }

  static void run_step(auto& harness, Script& script, const ScriptStep& step) {
    harness.run_step(script.emplace_back(step));
  }

  AgentHarness agent;
  CoordinatorHarness coordinator;
  Script agent_frames;
  Script coordinator_frames;
};

// Returns one seed for each sample budget.
template <Script LinkRecorder::* Side>
SeedCorpus make_link_seeds() {
  SeedCorpus seeds;
  for (int budget = 0; budget < std::ssize(get_sample_budgets()); ++budget) {
    LinkRecorder recorder;
    recorder.run_turn(0, AgentHarness::kIdle);
    for (int n = 0; n < 4; ++n) recorder.run_turn(3, (AgentHarness::kFlood * 16) + budget);
    for (int action = AgentHarness::kReserve; action < AgentHarness::kReconnect; ++action) {
      recorder.run_turn(action % 2 == 0 ? 4 : 2, (action * 16) + budget);
    }
    recorder.run_turn(4, AgentHarness::kIdle);
    seeds.push_back(serialize_script(recorder.*Side));
  }
  return seeds;
}

template <class Harness>
bool fuzz_link(std::string_view input) {
  const Script script = parse_script(input);
  Harness harness;
  for (const ScriptStep& step : script) harness.run_step(step);
  const auto has_frame = [](const ScriptStep& step) { return !step.frame.empty(); };
  return harness.received_frame_count > 1 &&
         harness.received_frame_count == std::ranges::count_if(script, has_frame);
}

}  // namespace

const FuzzTarget kAgentFrameTarget{"uplink", fuzz_link<CoordinatorHarness>,
                                   make_link_seeds<&LinkRecorder::agent_frames>,
                                   mutate_to_extremes};
const FuzzTarget kCoordinatorFrameTarget{"downlink", fuzz_link<AgentHarness>,
                                         make_link_seeds<&LinkRecorder::coordinator_frames>,
                                         mutate_to_extremes};

}  // namespace allot::fuzz
