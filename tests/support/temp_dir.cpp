#include "tests/support/temp_dir.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace allot::test {

TempDir::TempDir() : path_(std::filesystem::temp_directory_path() / "allot-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot create " + path_);
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string TempDir::write_file(const std::string& name, std::string_view contents) {
  std::ofstream file(get_path(name), std::ios::binary);
  if (!(file << contents << std::flush)) throw std::runtime_error("cannot write " + get_path(name));
  return get_path(name);
}

}  // namespace allot::test
