#pragma once

#include <functional>
#include <string>
#include <vector>

namespace allot {

// A program's command line, with --help, --version and --log-level built in. Each flag overrides an
// environment variable: --tls-cert has ALLOT_TLS_CERT. An empty variable counts as unset. Each
// `target` contains the default, and must be valid until parse() returns. Not thread-safe.
class Flags {
 public:
  struct Flag {
    std::string name;         // Including the dashes.
    std::string placeholder;  // Such as FILE; empty for a boolean flag.
    std::string help;
  };
  // Receives one value, and throws a std::exception that describes an invalid one.
  using Setter = std::function<void(const std::string&)>;

  Flags(std::string program, std::string description);

  void add_string_flag(Flag flag, std::string& target);
  void add_integer_flag(Flag flag, int& target, int min, int max);
  // The variable accepts true, false, yes, no, 1 or 0.
  void add_bool_flag(std::string name, std::string help, bool& target);
  void add_flag(Flag flag, Setter setter);
  // Calls `setter` for each use of the flag, or for each comma-separated value of its variable.
  void add_repeated_flag(Flag flag, Setter setter);

  // Returns false if it printed the help or the version, and the program should exit. Throws
  // std::invalid_argument with the name of the invalid flag or variable.
  [[nodiscard]] bool parse(int argc, const char* const* argv) const;

 private:
  struct Entry {
    Flag flag;
    Setter setter;
    bool repeatable = false;

    void apply(const std::string& source, const std::vector<std::string>& values) const;
    void apply_variable() const;
  };

  std::string program_;
  std::string description_;
  std::vector<Entry> entries_;
};

}  // namespace allot
