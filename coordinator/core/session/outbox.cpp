#include "coordinator/core/session/outbox.h"

#include "coordinator/core/catalog/catalog.h"

namespace allot::coordinator {

CoordinatorFrame* Outbox::get_frame(LinkId link, std::size_t bytes) {
  const auto found = queues_.find(link);
  if (found == queues_.end()) return nullptr;
  Queue& queue = found->second;
  if (!std::exchange(queue.flush_pending, true)) pending_links_.push_back(link);
  if (queue.current_bytes >= kTargetFrameBytes && bytes > 0) {
    queue.full_frames.push_back(std::exchange(queue.current_frame, {}));
    queue.current_bytes = 0;
  }
  queue.current_bytes += bytes;
  return &queue.current_frame;
}

void Outbox::send(LinkId link, Grant grant) {
  const std::size_t bytes = (grant.lease ? 384 : 128) + 10 * grant.retry_delays.size();
  if (CoordinatorFrame* frame = get_frame(link, bytes)) frame->grants.push_back(std::move(grant));
}

void Outbox::send(LinkId link, Recall recall) {
  const std::size_t bytes = 32 + recall.bucket.key.size();
  if (CoordinatorFrame* frame = get_frame(link, bytes)) frame->recalls.push_back(std::move(recall));
}

void Outbox::send(LinkId link, const Receipt& receipt) {
  if (CoordinatorFrame* frame = get_frame(link, 64)) frame->receipts.push_back(receipt);
}

void Outbox::send(LinkId link, const CatalogDelta& delta) {
  if (CoordinatorFrame* frame = get_frame(link, estimate_frame_bytes(delta)))
    frame->catalog_deltas.push_back(delta);
}

void Outbox::reject_link(LinkId link, std::string reason) {
  open_link(link);
  get_frame(link)->error = std::move(reason);
}

void Outbox::flush(std::function_ref<void(LinkId, CoordinatorFrame&, bool)> send) {
  for (const LinkId link : pending_links_) {
    const auto found = queues_.find(link);
    if (found == queues_.end()) continue;
    // Moved out, because `send` may close the link.
    Queue queue = std::exchange(found->second, {});
    for (CoordinatorFrame& full : queue.full_frames) send(link, full, false);
    send(link, queue.current_frame, true);
    if (!queue.current_frame.error.empty()) close_link(link);
    if (const auto remaining = queues_.find(link); remaining != queues_.end()) {
      queue.current_frame.grants.clear();
      // Reuse the allocation.
      remaining->second.current_frame.grants = std::move(queue.current_frame.grants);
    }
  }
  pending_links_.clear();
}

}  // namespace allot::coordinator
