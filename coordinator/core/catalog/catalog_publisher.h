#pragma once

#include "coordinator/core/catalog/catalog.h"
#include "coordinator/core/session/outbox.h"

namespace allot::coordinator {

// Sends the catalog and its deltas to subscribed links. Not thread-safe.
class CatalogPublisher {
 public:
  CatalogPublisher(const Catalog& catalog, Outbox& outbox) : catalog_(catalog), outbox_(outbox) {}

  [[nodiscard]] std::uint64_t get_version() const { return version_; }
  void set_version(std::uint64_t version) { version_ = version; }

  // Returns whether the agent's catalog, which has `agent_version`, must be replaced.
  bool add_subscriber(LinkId link, std::uint64_t agent_version);
  void remove_subscriber(LinkId link) { subscribers_.erase(link); }
  // Called once per frame from the agent, so that a large catalog is never queued in full.
  void send_next_page(LinkId link);
  [[nodiscard]] bool is_synced(LinkId link) const;

  void broadcast(std::vector<CatalogDelta> deltas);
  void broadcast(const Recall& reset);

 private:
  struct SubscriberState {
    std::optional<Catalog::Cursor> cursor;  // Set while the catalog is being sent.
    // Deltas that were too large to send at once. `backlog_index` is the next of the first batch.
    std::vector<std::shared_ptr<const std::vector<CatalogDelta>>> backlog;
    std::size_t backlog_index = 0;
  };

  void send_backlog(LinkId link, SubscriberState& subscriber);

  const Catalog& catalog_;
  Outbox& outbox_;
  std::uint64_t version_ = 0;
  boost::unordered_flat_map<LinkId, SubscriberState> subscribers_;
};

}  // namespace allot::coordinator
