#include "coordinator/core/catalog/catalog_publisher.h"

namespace allot::coordinator {

bool CatalogPublisher::add_subscriber(LinkId link, std::uint64_t agent_version) {
  SubscriberState& subscriber = subscribers_[link];
  if (agent_version == version_) return false;
  subscriber.cursor.emplace();
  return true;
}

void CatalogPublisher::send_next_page(LinkId link) {
  const auto found = subscribers_.find(link);
  if (found == subscribers_.end()) return;
  SubscriberState& subscriber = found->second;
  send_backlog(link, subscriber);
  if (!subscriber.cursor || !subscriber.backlog.empty()) return;
  std::vector<CatalogDelta> deltas;
  subscriber.cursor = catalog_.append_page(*subscriber.cursor, deltas);
  for (const CatalogDelta& delta : deltas) outbox_.send(link, delta);
}

bool CatalogPublisher::is_synced(LinkId link) const {
  const auto found = subscribers_.find(link);
  return found != subscribers_.end() && !found->second.cursor && found->second.backlog.empty();
}

void CatalogPublisher::broadcast(std::vector<CatalogDelta> deltas) {
  if (deltas.empty()) return;
  const auto shared = std::make_shared<const std::vector<CatalogDelta>>(std::move(deltas));
  for (auto& [link, subscriber] : subscribers_) {
    subscriber.backlog.push_back(shared);
    if (subscriber.backlog.size() == 1) send_backlog(link, subscriber);
  }
}

void CatalogPublisher::broadcast(const Recall& reset) {
  for (const auto& [link, subscriber] : subscribers_) outbox_.send(link, reset);
}

void CatalogPublisher::send_backlog(LinkId link, SubscriberState& subscriber) {
  for (std::size_t bytes = 0; !subscriber.backlog.empty() && bytes < kTargetFrameBytes / 4;) {
    const CatalogDelta& delta = (*subscriber.backlog.front())[subscriber.backlog_index++];
    bytes += estimate_frame_bytes(delta);
    outbox_.send(link, delta);
    if (subscriber.backlog_index < subscriber.backlog.front()->size()) continue;
    subscriber.backlog.erase(subscriber.backlog.begin());
    subscriber.backlog_index = 0;
  }
}

}  // namespace allot::coordinator
