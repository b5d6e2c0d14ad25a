#include "coordinator/store/backup/backup_file.h"

#include <boost/endian/conversion.hpp>

#include <format>
#include <fstream>
#include <system_error>

#include "common/wire/shard.h"

namespace allot::coordinator {
namespace {

void append_uint64(std::string& out, std::uint64_t value) {
  boost::endian::native_to_little_inplace(value);
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// Returns fewer than `count` bytes at the end of the file.
std::string read_up_to(std::istream& file, std::size_t count) {
  std::string bytes(count, '\0');
  bytes.resize(file.read(bytes.data(), static_cast<std::streamsize>(count)).gcount());
  return bytes;
}

std::string read_exactly(std::istream& file, std::size_t count) {
  std::string bytes = read_up_to(file, count);
  if (bytes.size() < count) throw std::runtime_error("it is truncated");
  return bytes;
}

std::uint64_t read_uint64(std::istream& file) {
  const std::string bytes = read_exactly(file, sizeof(std::uint64_t));
  return boost::endian::load_little_u64(reinterpret_cast<const unsigned char*>(bytes.data()));
}

void read_header(std::istream& file) {
  if (!file) throw std::system_error(errno, std::generic_category());
  if (read_up_to(file, kBackupMagic.size()) != kBackupMagic) {
    throw std::runtime_error("it was not made by `allotctl backup`");
  }
  if (read_exactly(file, kBackupVersionLine.size()) != kBackupVersionLine) {
    throw std::runtime_error("its format is not version 1; a newer Allot may have written it");
  }
}

std::string read_frame(std::istream& file, std::uint64_t& checksum) {
  const std::uint64_t length = read_uint64(file);
  if (length > kMaxBackupChunkBytes) throw std::runtime_error("it is damaged: a length is wrong");
  std::string bytes = read_exactly(file, length);
  checksum = hash_bytes(bytes, checksum);
  if (read_uint64(file) != checksum) throw std::runtime_error("it is damaged: a checksum is wrong");
  return bytes;
}

}  // namespace

void BackupWriter::append_frame(std::string_view batch) {
  checksum_ = hash_bytes(batch, checksum_);
  append_uint64(bytes_, batch.size());
  bytes_ += batch;
  append_uint64(bytes_, checksum_);
}

void read_backup(const std::string& path, std::function_ref<void(const std::string&)> visit) {
  try {
    std::ifstream file(path, std::ios::binary);
    read_header(file);
    std::uint64_t checksum = 0;
    for (std::string batch; !(batch = read_frame(file, checksum)).empty();) visit(batch);
    if (!read_up_to(file, 1).empty())
      throw std::runtime_error("it is damaged: data follows the end frame");
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::format("cannot use the backup {}: {}", path, error.what()));
  }
}

}  // namespace allot::coordinator
