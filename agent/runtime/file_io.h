#pragma once

#include <fcntl.h>
#include <sys/file.h>

#include <filesystem>
#include <system_error>

#include "common/net/unique_fd.h"
#include "common/process/log.h"

// System calls on the files in --data. Failures throw std::system_error with the path.
namespace allot::agent::runtime {

int check_system_call(auto result, const std::filesystem::path& path) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), path.string());
  return static_cast<int>(result);
}

// The files contain the users' keys, so only the owner may read a new one.
inline net::UniqueFd open_file(const std::filesystem::path& path, int flags) {
  return net::UniqueFd(check_system_call(open(path.c_str(), flags | O_CLOEXEC, 0600), path));
}

inline void write_and_sync(int file, std::string_view bytes, const std::filesystem::path& path) {
  while (!bytes.empty())
    bytes.remove_prefix(check_system_call(write(file, bytes.data(), bytes.size()), path));
  check_system_call(fsync(file), path);
}

// Replaces `path` atomically, and returns the new file, which is locked before it gets that name.
// The replacement is durable only after sync_directory().
inline net::UniqueFd replace_file(const std::filesystem::path& path, std::string_view bytes) {
  const std::filesystem::path temporary_path = path.string() + ".new";
  net::UniqueFd file = open_file(temporary_path, O_WRONLY | O_CREAT | O_TRUNC);
  check_system_call(flock(file.get(), LOCK_EX), temporary_path);
  write_and_sync(file.get(), bytes, temporary_path);
  std::filesystem::rename(temporary_path, path);
  return file;
}

inline void sync_directory(const std::filesystem::path& path) {
  check_system_call(fsync(open_file(path, O_DIRECTORY).get()), path);
}

// Returns false if `save` throws an Error, which is logged unless it repeats `last_error`.
template <class Error = std::exception>
bool try_save(std::string_view description, std::string& last_error, auto save) {
  try {
    save();
    last_error.clear();
    return true;
  } catch (const Error& error) {
    if (std::exchange(last_error, error.what()) != error.what())
      get_logger().error("cannot save {}: {}", description, error.what());
    return false;
  }
}

}  // namespace allot::agent::runtime
