#pragma once

#include <string>
#include <string_view>

namespace allot::test {

// A new temporary directory. The destructor removes it with its contents.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  [[nodiscard]] const std::string& get_path() const { return path_; }
  [[nodiscard]] std::string get_path(const std::string& name) const { return path_ + '/' + name; }
  // Creates or replaces a file, and returns its path.
  std::string write_file(const std::string& name, std::string_view contents);

 private:
  std::string path_;
};

}  // namespace allot::test
