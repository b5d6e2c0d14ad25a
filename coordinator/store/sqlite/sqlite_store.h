#pragma once

#include <filesystem>
#include <memory>

#include "coordinator/store/identity.h"
#include "coordinator/store/sqlite/boot_info.h"
#include "coordinator/store/store.h"

namespace allot::coordinator {

inline constexpr std::string_view kStoreFile = "allot.db";

// Opens the store in `directory` and migrates its format, or creates both with `origin`. Throws
// StoreError if it is in use, damaged, of a newer format or not Allot's, because reinitializing it
// would drop every limit.
std::unique_ptr<Store> open_sqlite_store(const std::filesystem::path& directory,
                                         const BootInfo& boot,
                                         StoreOrigin origin = StoreOrigin::kEmpty);

// Atomically creates a store from `source`. Its `clean_shutdown` is false, and its clock resumes
// from the last batch's. Throws StoreError, also if a store exists.
void restore_sqlite_store(const std::filesystem::path& directory, const BootInfo& boot,
                          const Store::BatchSource& source);

}  // namespace allot::coordinator
