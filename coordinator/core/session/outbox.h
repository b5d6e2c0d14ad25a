#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include <functional>
#include <vector>

#include "common/wire/messages.h"

namespace allot::coordinator {

// Identifies one connection. Never reused, and never 0.
using LinkId = std::uint64_t;

// Collects the messages for each link into frames of bounded size. Not thread-safe.
class Outbox {
 public:
  void open_link(LinkId link) { queues_[link]; }
  void close_link(LinkId link) { queues_.erase(link); }

  // Returns the link's next frame, with capacity for `bytes` more, or null if `link` is closed.
  CoordinatorFrame* get_frame(LinkId link, std::size_t bytes = 0);
  void send(LinkId link, Grant grant);
  void send(LinkId link, Recall recall);
  void send(LinkId link, const Receipt& receipt);
  void send(LinkId link, const CatalogDelta& delta);
  using Message = std::variant<Grant, Recall, Receipt>;
  void send_message(LinkId link, Message message) {
    std::visit([&](auto& content) { send(link, std::move(content)); }, message);
  }
  // Answers `report` with `status`, if it is a lease request.
  void reject_request(LinkId link, const BucketReport& report, Grant::Status status) {
    if (report.type == BucketReport::Type::kLeaseRequest)
      send(link, Grant{.correlation_id = report.correlation_id, .status = status});
  }
  // Sends `reason` and closes `link`.
  void reject_link(LinkId link, std::string reason);

  // `last` is set for the final frame of each link in this flush.
  void flush(std::function_ref<void(LinkId, CoordinatorFrame& frame, bool last)> send);

 private:
  struct Queue {
    std::vector<CoordinatorFrame> full_frames;
    CoordinatorFrame current_frame;
    std::size_t current_bytes = 0;
    bool flush_pending = false;
  };

  boost::unordered_flat_map<LinkId, Queue> queues_;
  std::vector<LinkId> pending_links_;
};

}  // namespace allot::coordinator
