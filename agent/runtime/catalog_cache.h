#pragma once

#include <filesystem>
#include <optional>

#include "agent/runtime/catalog_snapshot.h"
#include "common/net/worker.h"

namespace allot::agent::runtime {

// Catalog changes within this delay are saved together.
inline constexpr Duration kSaveDelay = std::chrono::milliseconds(200);

// The minimum interval between two writes of the StoreContact.
inline constexpr Duration kContactSaveInterval = std::chrono::milliseconds(250);

// Persists a CatalogSnapshot and its StoreContact in a directory, on a worker thread. Must be used
// on `loop`. The destructor waits for the writes in flight.
class CatalogCache {
 public:
  // `on_save_due` must call save_snapshot(). Throws if `directory` is not writable.
  CatalogCache(net::Loop& loop, std::filesystem::path directory, net::Task on_save_due);
  ~CatalogCache();

  // Returns nullopt if none was saved. Throws if the file is corrupt or has a newer format.
  [[nodiscard]] std::optional<CatalogSnapshot> load_snapshot() const;
  // Returns the binding of the saved `snapshot`. Throws as load_snapshot() does.
  [[nodiscard]] StoreBinding load_store_binding(const CatalogSnapshot& snapshot) const;
  // Saves the store's id and the time of contact, within kContactSaveInterval.
  void record_store_contact(StoreId store_id);

  // Schedules a save if either value differs from the previous call's.
  void record_catalog_state(std::uint64_t version, std::uint32_t fleet_size);
  [[nodiscard]] bool is_stale() const { return stale_; }
  // Replaces the file atomically. A failure is logged and retried, and leaves the old file.
  void save_snapshot(CatalogSnapshot snapshot);

 private:
  void finish_save(bool failed, Duration delay);
  void schedule_save();
  void save_store_contact();
  // Runs on the worker thread.
  void write_store_contact(const StoreContact& contact);

  net::Loop& loop_;
  std::filesystem::path directory_;
  std::optional<std::pair<std::uint64_t, std::uint32_t>> recorded_state_;
  bool stale_ = false;
  bool save_in_flight_ = false;
  Time earliest_save_at_;
  std::string logged_save_error_;  // Used only by the worker thread.
  std::optional<StoreContact> unsaved_contact_;
  // True while a write is in flight, and for kContactSaveInterval after it.
  bool contact_save_blocked_ = false;
  // Only the worker thread uses these two.
  std::optional<StoreId> saved_store_id_;
  std::string logged_contact_error_;
  net::Timer contact_timer_;
  net::Timer save_timer_;
  net::Worker worker_;
};

}  // namespace allot::agent::runtime
