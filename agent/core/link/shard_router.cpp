#include "agent/core/link/shard_router.h"

#include <algorithm>

#include "common/wire/messages.h"

namespace allot::agent {

CatalogSubscriber::CatalogSubscriber(const Options& options, Catalog& catalog, Time now)
    : catalog_(catalog),
      seed_(options.incarnation),
      has_catalog_(options.catalog.has_value()),
      store_id_(options.store.store_id) {
  if (options.store.has_budgets && options.store.contact_age != kForever)
    last_contact_at_ = now - options.store.contact_age;
  if (!options.catalog) return;
  for (CatalogDelta delta : *options.catalog) {
    // The coordinator assigns ids, and may have another store by now.
    if (auto* budget_delta = std::get_if<BudgetDelta>(&delta)) budget_delta->id = 0;
    catalog_.apply_delta(delta, now);
  }
}

bool CatalogSubscriber::handle_frame(const CoordinatorFrame& frame, Time now) {
  if (frame.hello_ack) {
    loading_catalog_.reset();
    loading_store_id_ = frame.hello_ack->store_id;
  }
  if (frame.hello_ack && frame.hello_ack->replaces_catalog) loading_catalog_.emplace(seed_);
  for (const CatalogDelta& delta : frame.catalog_deltas)
    (loading_catalog_ ? *loading_catalog_ : catalog_).apply_delta(delta, now);
  if (frame.catalog_version != 0 || !loading_catalog_) version_ = frame.catalog_version;
  if (frame.catalog_version == 0) return false;
  if (loading_catalog_) catalog_.replace(*std::exchange(loading_catalog_, std::nullopt), now);
  has_catalog_ = true;
  store_id_ = loading_store_id_;
  return true;
}

StoreBinding CatalogSubscriber::get_store_binding(Time now) const {
  return {.store_id = store_id_,
          .has_budgets = has_budgets(),
          .contact_age = last_contact_at_ ? get_remaining_time(now, *last_contact_at_) : kForever};
}

// The coordinator decides, from Hello::store. The agent only has to detect a shard link whose hello
// was sent before the agent changed stores.
std::optional<std::string> CatalogSubscriber::validate_store(LinkId link,
                                                             const CoordinatorFrame& frame) const {
  if (frame.mismatched_store_id != 0)
    return format_store_mismatch(store_id_, frame.mismatched_store_id);
  if (!frame.hello_ack || frame.hello_ack->protocol_version != kProtocolVersion)
    return std::nullopt;
  const StoreId store_id = frame.hello_ack->store_id;
  if (link != kCatalogLink && is_other_store(store_id))
    return format_store_mismatch(store_id_, store_id);
  return std::nullopt;
}

ShardRouter::ShardRouter(const Options& options, Catalog& catalog, Time now)
    : subscriber_(options, catalog, now),
      hello_{.incarnation = options.incarnation,
             .name = options.name.substr(0, kMaxNameBytes),
             .version = options.version},
      started_at_(now),
      startup_deadline_(now + kCoordinatorTimeout),
      wall_offset_(options.wall_time.time_since_epoch() - now.time_since_epoch()),
      fleet_size_(std::max(1U, options.fleet_size)) {}

void ShardRouter::handle_connect(LinkId link, Time now) {
  ++hello_.session;
  hello_.is_shard_link = link != kCatalogLink;
  hello_.catalog_version = subscriber_.get_version();
  hello_.store = subscriber_.get_store_binding(now);
  sessions_[link].handle_connect(hello_, now);
}

void ShardRouter::close(LinkId link, std::string error) {
  sessions_[link].close(std::move(error));
  // In a cluster, one unreachable coordinator does not imply an outage.
  if (link == kCatalogLink && urls_.size() == 1) end_startup_in_outage();
  update_link_state();
}

void ShardRouter::end_startup_in_outage() {
  if (is_starting()) assumed_empty_at_ = started_at_;
  startup_deadline_ = kNever;
}

bool ShardRouter::handle_frame(LinkId link, const CoordinatorFrame& frame, Time now) {
  Session& session = sessions_[link];
  if (auto error = subscriber_.validate_store(link, frame)) {
    mismatched_links_.insert(link);
    close(link, *std::move(error));
    return false;
  }
  if (!session.handle_frame(frame, now)) {
    if (!session.get_error().empty()) close(link, session.get_error());
    return false;
  }
  if (link == kCatalogLink && !handle_catalog_frame(frame, now)) return false;
  const bool was_open = session.is_open();
  session.mark_open();
  subscriber_.record_store_contact(now);
  mismatched_links_.erase(link);
  if (link == kCatalogLink && (frame.shard_map || !was_open)) sync_coordinator_urls();
  for (const std::uint32_t shard : session.shards)
    acknowledged_sequences_[shard] = session.get_acknowledged_sequence();
  update_link_state();
  return true;
}

// Returns false while the session waits for the rest of the catalog.
bool ShardRouter::handle_catalog_frame(const CoordinatorFrame& frame, Time now) {
  Session& session = sessions_[kCatalogLink];
  wall_offset_ = frame.wall_time.time_since_epoch() - now.time_since_epoch();
  const bool is_first_catalog = !has_catalog();
  if (!subscriber_.handle_frame(frame, now)) {
    session.request_frame_if_idle();  // The response to each frame has the next page.
    return session.is_open();
  }
  // No check could be decided without a catalog, so the startup timeout begins now.
  if (is_first_catalog) startup_deadline_ = now + kCoordinatorTimeout;
  return true;
}

void ShardRouter::sync_coordinator_urls() {
  const std::vector<std::string>& listed_urls =
      sessions_[kCatalogLink].get_shard_map().coordinator_urls;
  for (LinkId link = kCatalogLink + 1; link < urls_.size(); ++link) {
    if (subscriber_.is_other_store(sessions_[link].get_hello_ack().store_id))
      close(link, "the agent has changed stores");
    if (std::ranges::find(listed_urls, urls_[link]) != listed_urls.end()) continue;
    urls_[link].clear();
    mismatched_links_.erase(link);
    close(link);
  }
  for (const std::string& url : listed_urls) {
    if (std::ranges::find(urls_, url) != urls_.end()) continue;
    const auto unused = std::find(urls_.begin() + 1, urls_.end(), "");
    (unused == urls_.end() ? urls_.emplace_back() : *unused) = url;
  }
  sessions_.resize(urls_.size());
}

bool ShardRouter::reassign_shard(std::uint32_t shard, Epoch epoch, const Session& new_owner) {
  const bool is_newer_epoch = epoch > epochs_[shard];
  for (Session& session : sessions_) {
    if (!session.shards.contains(shard)) continue;
    if (!is_newer_epoch) return false;
    session.shards -= ShardSet::make_single(shard);
    session.superseded_shards |= ShardSet::make_single(shard);
  }
  return is_newer_epoch || !new_owner.superseded_shards.contains(shard);
}

ShardRouter::AcquiredShards ShardRouter::apply_shard_map(LinkId link, Time now) {
  Session& session = sessions_[link];
  const ShardSet previous_shards = std::exchange(session.shards, {});
  AcquiredShards acquired;
  for (const ShardRange& range : session.get_shard_map().shards) {
    for (std::uint32_t shard = range.first; shard < range.first + range.count; ++shard) {
      if (!reassign_shard(shard, range.epoch, session)) continue;
      session.shards |= ShardSet::make_single(shard);
      if (std::exchange(epochs_[shard], range.epoch) != range.epoch)
        acquired.new_epoch_shards |= ShardSet::make_single(shard);
    }
  }
  session.superseded_shards -= session.shards;
  acquired.shards = (session.shards - previous_shards) | acquired.new_epoch_shards;
  if (previous_shards - session.shards) migration_deadline_ = now + kCoordinatorTimeout;
  migrating_shards_ = (migrating_shards_ | previous_shards) - session.shards;
  update_link_state();
  return acquired;
}

void ShardRouter::update_link_state() {
  connected_shards_ = migrating_shards_;
  Duration max_round_trip{};
  std::uint32_t max_fleet_size = 0;
  for (const Session& session : sessions_) {
    if (session.is_up()) connected_shards_ |= session.shards;
    if (!session.is_open()) continue;
    max_round_trip = std::max(max_round_trip, session.get_round_trip());
    if (session.shards) max_fleet_size = std::max(max_fleet_size, session.get_fleet_size());
  }
  if (max_round_trip != Duration()) round_trip_ = max_round_trip;
  if (max_fleet_size != 0) fleet_size_ = max_fleet_size;
  if (connected_shards_ != ShardSet::make_full()) return;
  startup_deadline_ = kNever;
  assumed_empty_at_.reset();
}

std::uint64_t ShardRouter::request_catalog_frame() {
  sessions_[kCatalogLink].request_frame();
  return last_sequence_ + 1;
}

Time ShardRouter::get_deadline() const {
  Time next = std::min(startup_deadline_, migrating_shards_ ? migration_deadline_ : kNever);
  for (const Session& session : sessions_) next = std::min(next, session.get_deadline());
  return next;
}

void ShardRouter::tick(Time now) {
  if (now >= startup_deadline_) end_startup_in_outage();
  if (now >= migration_deadline_) migrating_shards_ = {};
  for (LinkId link = 0; link < sessions_.size(); ++link) {
    Session& session = sessions_[link];
    const bool had_failed = !session.get_error().empty();
    session.tick(now);
    if (!had_failed && !session.get_error().empty()) close(link, session.get_error());
  }
  update_link_state();
}

}  // namespace allot::agent
