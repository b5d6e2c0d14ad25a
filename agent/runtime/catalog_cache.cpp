#include "agent/runtime/catalog_cache.h"

#include <format>

#include "agent/runtime/file_io.h"
#include "common/process/clock.h"
#include "common/process/text_file.h"

namespace allot::agent::runtime {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kCatalogFileName = "catalog";
constexpr std::string_view kContactFileName = "store";
constexpr std::size_t kMaxFileBytes = std::size_t{1} << 30;
constexpr Duration kSaveRetryDelay = std::chrono::seconds(5);

WallTime read_wall_clock() {
  return std::chrono::floor<Duration>(std::chrono::system_clock::now());
}

// Does not fsync. `bytes` fits one disk sector, so a power loss leaves the old or new contents.
void overwrite_file(const fs::path& path, std::string_view bytes) {
  check_system_call(write(open_file(path, O_WRONLY).get(), bytes.data(), bytes.size()), path);
}

// Returns nullopt if the file does not exist.
auto read_data_file(const fs::path& path, auto decode, std::string_view effect_of_deletion)
    -> std::optional<decltype(decode(""))> {
  if (!fs::exists(path)) return std::nullopt;
  const std::string text = read_text_file(path, kMaxFileBytes);
  try {
    return decode(text);
  } catch (const std::exception& error) {
    throw std::runtime_error(std::format("cannot use {}: {}; without this file, the agent would {}",
                                         path.string(), error.what(), effect_of_deletion));
  }
}

// Locks `directory`, because an agent and its replacement may write the same file.
void replace_shared_file(const fs::path& directory, std::string_view name, std::string_view bytes) {
  const net::UniqueFd lock = open_file(directory, O_DIRECTORY);
  check_system_call(flock(lock.get(), LOCK_EX), directory);
  replace_file(directory / name, bytes);
  sync_directory(directory);
}

}  // namespace

CatalogCache::CatalogCache(net::Loop& loop, fs::path directory, net::Task on_save_due)
    : loop_(loop),
      directory_(std::move(directory)),
      contact_timer_(loop,
                     [this] {
                       contact_save_blocked_ = false;
                       save_store_contact();
                     }),
      save_timer_(loop, std::move(on_save_due)) {
  std::error_code error;
  fs::create_directories(directory_, error);
  if (!error && access(directory_.c_str(), W_OK | X_OK) != 0) {
    error.assign(errno, std::generic_category());
  }
  if (error) throw std::system_error(error, "cannot write data to " + directory_.string());
}

CatalogCache::~CatalogCache() {
  if (unsaved_contact_)
    worker_.post([this, contact = *unsaved_contact_] { write_store_contact(contact); });
}

std::optional<CatalogSnapshot> CatalogCache::load_snapshot() const {
  return read_data_file(directory_ / kCatalogFileName, decode_catalog_snapshot,
                        "wait for a coordinator");
}

StoreBinding CatalogCache::load_store_binding(const CatalogSnapshot& snapshot) const {
  const bool has_budgets = !snapshot.catalog.empty();
  const auto contact = read_data_file(directory_ / kContactFileName, decode_store_contact,
                                      "accept any store that has budgets");
  // Release 0.2.0 did not write the file.
  if (!contact) return {.has_budgets = has_budgets, .contact_age = kForever};
  return {contact->store_id, has_budgets, std::max(Duration(), read_wall_clock() - contact->time)};
}

void CatalogCache::record_store_contact(StoreId store_id) {
  unsaved_contact_ = {store_id, read_wall_clock()};
  save_store_contact();
}

void CatalogCache::save_store_contact() {
  if (!unsaved_contact_ || contact_save_blocked_) return;
  contact_save_blocked_ = true;
  worker_.post([this, contact = *std::exchange(unsaved_contact_, std::nullopt)] {
    write_store_contact(contact);
    loop_.post([this] { contact_timer_.set_deadline(now() + kContactSaveInterval); });
  });
}

// After a failure, the next contact replaces the file.
void CatalogCache::write_store_contact(const StoreContact& contact) {
  const std::string bytes = encode_store_contact(contact);
  try_save("the store's id", logged_contact_error_, [&] {
    if (std::exchange(saved_store_id_, std::nullopt) == contact.store_id) {
      overwrite_file(directory_ / kContactFileName, bytes);
    } else {
      replace_shared_file(directory_, kContactFileName, bytes);
    }
    saved_store_id_ = contact.store_id;
  });
}

void CatalogCache::record_catalog_state(std::uint64_t version, std::uint32_t fleet_size) {
  const std::pair state(version, fleet_size);
  if (std::exchange(recorded_state_, state) == state) return;
  stale_ = true;
  schedule_save();
}

void CatalogCache::save_snapshot(CatalogSnapshot snapshot) {
  stale_ = false;
  save_in_flight_ = true;
  save_timer_.cancel();
  worker_.post([this, owned_snapshot = std::move(snapshot)] {
    const Time start = now();
    const bool failed = !try_save("the catalog", logged_save_error_, [&] {
      replace_shared_file(directory_, kCatalogFileName, encode_catalog_snapshot(owned_snapshot));
    });
    // A proportional delay bounds the CPU time spent on a large catalog that changes often.
    const Duration delay = failed ? kSaveRetryDelay : (now() - start) * 10;
    loop_.post([this, delay, failed] { finish_save(failed, delay); });
  });
}

void CatalogCache::finish_save(bool failed, Duration delay) {
  save_in_flight_ = false;
  stale_ |= failed;
  earliest_save_at_ = now() + delay;
  schedule_save();
}

void CatalogCache::schedule_save() {
  if (!stale_ || save_in_flight_ || save_timer_.get_deadline() != kNever) return;
  save_timer_.set_deadline(std::max(earliest_save_at_, now() + kSaveDelay));
}

}  // namespace allot::agent::runtime
