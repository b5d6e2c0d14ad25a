#include "tests/sim/simulation/sim_agent.h"

#include <ranges>

#include "common/net/limits.h"

namespace allot::sim {

using namespace std::chrono_literals;

SimAgent::SimAgent(EventQueue& events, Random& random, const SimCoordinatorList& coordinators,
                   std::string name)
    : SimProcess(events, random), coordinators_(coordinators), name_(std::move(name)) {
  clock_offset_ = random.next_in_range(0h, 1000h);
}

void SimAgent::start(bool keep_catalog) {
  if (is_alive()) return;
  if (!keep_catalog) saved_catalog_.reset();
  agent::runtime::Options options{
      .name = name_, .bootstrap_catalog = saved_catalog_, .has_external_ledger_saver = true};
  std::vector<net::Url>& urls = options.link.coordinator_urls;
  for (const auto& each : coordinators_) urls.push_back(net::Url::parse(each->get_url()));
  std::ranges::rotate(urls, urls.begin() + random_.next_in_range(0, std::ssize(urls) - 1));
  ++incarnation_count_;
  run_now([&] {
    runtime_ = std::make_unique<agent::runtime::Runtime>(std::move(options));
    runtime_->open_mailbox(0, [this](agent::RequestId request_id, const agent::Decision& decision) {
      handle_decision(request_id, &decision);
    });
    runtime_->with_core([this](agent::Agent& core) { core_ = &core; });
    core_->get_ledger().restore(std::ranges::to<std::vector>(saved_ledger_ | std::views::values));
    schedule_ledger_save();
  });
}

void SimAgent::save_ledger() {
  agent::Ledger& ledger = core_->get_ledger();
  while (ledger.has_changes()) {
    for (const agent::LedgerRecord& record : ledger.take_changes()) {
      saved_ledger_[record.adjustment.id] = record;
      if (record.erased) saved_ledger_.erase(record.adjustment.id);
    }
  }
  ledger.confirm_saved();
  for (const auto& action : std::exchange(on_save, {})) action();
}

void SimAgent::schedule_ledger_save() {
  schedule_action(500ms, [this] {
    save_ledger();
    schedule_ledger_save();
  });
}

void SimAgent::kill() {
  if (!is_alive()) return;
  if (core_->is_ready())
    saved_catalog_ = {core_->get_catalog().to_deltas(), core_->get_fleet_size()};
  cancel_pending_events();
  runtime_.reset();
  core_ = nullptr;
  stopping_ = shutting_down_ = false;
  on_shutdown.clear();
  on_save.clear();
  for (auto& [request_id, callback] : std::exchange(pending_callbacks_, {})) callback(nullptr);
}

void SimAgent::stop() {
  run_action([this] {
    if (!is_alive() || std::exchange(stopping_, true)) return;
    runtime_->stop_waiting();
    begin_shutdown_if_drained();
  });
}

// As allot-agent does once its frontends have no pending request.
void SimAgent::begin_shutdown_if_drained() {
  if (!stopping_ || !pending_callbacks_.empty() || std::exchange(shutting_down_, true)) return;
  post_task([this] {
    for (const auto& action : on_shutdown) action();
    runtime_->begin_shutdown();
  });
}

void SimAgent::handle_exit() {
  save_ledger();
  kill();
}

const agent::Decision* SimAgent::check(const agent::Check& check,
                                       std::function_ref<DecisionCallback()> make_callback) {
  bool decided = false;
  run_now([&] {
    decided = runtime_->check({}, check, ++last_request_id_, get_time(), decision_);
    if (decided) events_.record_trace(decision_);
    if (!decided) pending_callbacks_[last_request_id_] = make_callback();
  });
  return decided ? &decision_ : nullptr;
}

void SimAgent::cancel_check(agent::RequestId request_id) {
  if (!pending_callbacks_.contains(request_id)) return;
  run_now([&] {
    runtime_->cancel_request(request_id);
    handle_decision(request_id, nullptr);
  });
}

agent::CheckError SimAgent::settle(agent::Ticket ticket, std::span<const agent::ActualCost> costs) {
  const auto text = runtime_->get_signer().sign_ticket(ticket);
  agent::CheckError error{};
  run_now([&] { error = runtime_->settle(text.get_view(), costs, get_time()); });
  return error;
}

agent::CheckError SimAgent::charge(const agent::CheckItem& item, std::string_view id) {
  agent::CheckError error{};
  run_now([&] { error = runtime_->charge(item, id, get_time()); });
  return error;
}

void SimAgent::handle_decision(agent::RequestId request_id, const agent::Decision* decision) {
  if (decision != nullptr) events_.record_trace(*decision);
  pending_callbacks_.extract(request_id).mapped()(decision);
  begin_shutdown_if_drained();
}

std::shared_ptr<SimSocket> SimAgent::dial(const std::string& host) {
  SimCoordinator& server = **std::ranges::find(coordinators_, host, &SimCoordinator::get_url);
  const auto make_channel = [&](const ChannelConfig& config) {
    return std::make_shared<Channel>(events_, random_, config, blocked_until_[&server]);
  };
  auto socket = std::make_shared<SimSocket>(*this, make_channel(network_path.upstream));
  server.connect_socket(socket, make_channel(network_path.downstream));
  schedule_action(net::kStepTimeout, [socket] {
    if (!socket->is_open()) socket->schedule_close({});
  });
  std::erase_if(sockets_, [](const auto& each) { return each.expired(); });
  sockets_.push_back(socket);
  return socket;
}

// Each end notices after a random delay.
void SimAgent::drop_connections() {
  for (const auto& each : sockets_) {
    const std::shared_ptr<SimSocket> client = each.lock();
    const std::shared_ptr<SimSocket> server = client ? client->peer.lock() : nullptr;
    if (!server || !client->is_open()) continue;
    client->get_output().drop_connection();
    server->get_output().drop_connection();
    client->schedule_close(random_.next_in_range(0ms, 50ms));
    server->schedule_close(random_.next_in_range(0ms, 2s));
  }
}

void SimAgent::block_traffic(const SimCoordinator& coordinator, Time end) {
  blocked_until_[&coordinator] = std::max(blocked_until_[&coordinator], end);
}

}  // namespace allot::sim
