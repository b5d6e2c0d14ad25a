#include <fcntl.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <filesystem>
#include <format>
#include <fstream>

#include "common/net/unique_fd.h"
#include "coordinator/ctl/api_connection.h"
#include "coordinator/store/backup/backup_file.h"

namespace allot::ctl {
namespace {

namespace fs = std::filesystem;

// Throws unless `path` is absent, empty or a backup, so that a typo cannot overwrite a store or a
// budgets file.
void require_replaceable(const fs::path& path) {
  if (!fs::exists(path)) return;
  if (fs::is_regular_file(path)) {
    std::string start(coordinator::kBackupMagic.size(), '\0');
    std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
    if (start == coordinator::kBackupMagic || fs::is_empty(path)) return;
  }
  throw std::runtime_error(path.string() + " exists and is not a backup; name another file");
}

// Writes a temporary file with mode 0600, which commit() atomically renames to the target.
class AtomicFileWriter {
 public:
  explicit AtomicFileWriter(fs::path target)
      : target_path_(std::move(target)),
        temp_path_(target_path_.string() + ".XXXXXX"),
        file_(check_syscall(mkstemp(temp_path_.data()))) {}
  AtomicFileWriter(const AtomicFileWriter&) = delete;
  AtomicFileWriter& operator=(const AtomicFileWriter&) = delete;
  ~AtomicFileWriter() { unlink(temp_path_.c_str()); }

  [[nodiscard]] const std::string& get_temp_path() const { return temp_path_; }

  void append(std::string_view bytes) {
    while (!bytes.empty())
      bytes.remove_prefix(check_syscall(write(file_.get(), bytes.data(), bytes.size())));
  }

  void commit() {
    check_syscall(fsync(file_.get()));
    check_syscall(rename(temp_path_.c_str(), target_path_.c_str()));
    const net::UniqueFd directory(
        check_syscall(open(target_path_.parent_path().c_str(), O_RDONLY)));
    check_syscall(fsync(directory.get()));
  }

 private:
  template <class Result>
  Result check_syscall(Result result) const {
    if (result >= 0) return result;
    const int error_number = errno;
    throw std::system_error(error_number, std::generic_category(),
                            "cannot write " + target_path_.string());
  }

  fs::path target_path_;
  std::string temp_path_;
  net::UniqueFd file_;
};

std::int64_t download_backup(ApiConnection& coordinator, AtomicFileWriter& writer) {
  ProgressReporter progress;
  std::int64_t bytes = 0;
  std::optional<std::string> after;
  do {
    const Reply chunk =
        coordinator.send_request({"POST", "/v1/backup" + make_query({{"after", after}})});
    writer.append(chunk.body);
    progress.update("read " + format_plural(bytes += std::ssize(chunk.body), "byte"));
    const auto next = chunk.headers.find("allot-next");
    after = next == chunk.headers.end() ? std::nullopt : std::optional(next->second);
  } while (after);
  return bytes;
}

}  // namespace

int save_backup(const Arguments& arguments) {
  if (arguments.file.empty() || arguments.file == "-")
    throw std::invalid_argument("name a file for the backup");
  ApiConnection coordinator = ApiConnection::open_coordinator(arguments);
  require_replaceable(arguments.file);
  AtomicFileWriter writer(fs::weakly_canonical(fs::absolute(arguments.file)));
  const std::int64_t bytes = download_backup(coordinator, writer);
  coordinator::read_backup(writer.get_temp_path(), [](const std::string& /*batch*/) {});
  writer.commit();
  print_result(arguments, {{"file", arguments.file}, {"bytes", bytes}},
               std::format("Saved {} to {}", format_plural(bytes, "byte"), arguments.file));
  return 0;
}

}  // namespace allot::ctl
