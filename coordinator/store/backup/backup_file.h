#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

// A backup is a list of encoded WriteBatches which, applied in order, fill any empty store.
//
//   backup = "Allot backup 1\n" frame* end     1 is the version of the format
//   frame  = length bytes checksum             both numbers are 64 bits, little-endian
//   end    = a frame with no bytes
//
// A checksum is XXH3 of the bytes, seeded with the previous checksum, so it covers their order.
namespace allot::coordinator {

inline constexpr std::string_view kBackupMagic = "Allot backup ";
inline constexpr std::string_view kBackupVersionLine = "1\n";
// The maximum size of one frame, and of all the frames that a client has not yet fetched.
inline constexpr std::size_t kMaxBackupChunkBytes = std::size_t{96} << 20;

// Frames encoded batches into the bytes of a backup. Not thread-safe.
class BackupWriter {
 public:
  // Ignores an empty `batch`, which would read as the end frame.
  void append_batch(std::string_view batch) {
    if (!batch.empty()) append_frame(batch);
  }
  void append_end_frame() { append_frame({}); }

  [[nodiscard]] std::size_t size() const { return bytes_.size(); }
  // Returns the bytes appended since the last call.
  std::string take_bytes() { return std::exchange(bytes_, {}); }

 private:
  void append_frame(std::string_view batch);

  std::string bytes_ = std::string(kBackupMagic).append(kBackupVersionLine);
  std::uint64_t checksum_ = 0;
};

// Visits the encoded batches of the file at `path`. Throws std::runtime_error, naming the file and
// the cause, if it is not a backup, is damaged, truncated or of another version, or `visit` throws.
void read_backup(const std::string& path, std::function_ref<void(const std::string&)> visit);

}  // namespace allot::coordinator
