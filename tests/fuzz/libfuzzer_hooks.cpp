#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "common/process/log.h"
#include "tests/fuzz/fuzz_target.h"

// libFuzzer's hooks. libFuzzer ignores arguments that start with two dashes, so this file parses
// them: --target=NAME, --write-seeds=DIR and --list.
namespace {

using allot::fuzz::FuzzTarget;

const FuzzTarget* selected_target = nullptr;

std::string_view get_flag_value(std::string_view prefix, std::span<char*> arguments) {
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(prefix)) return argument.substr(prefix.size());
  }
  return {};
}

void write_seeds(const std::filesystem::path& directory) {
  int number = 0;
  for (const std::string& seed : selected_target->make_seeds()) {
    std::ofstream(directory / ("seed-" + std::to_string(number++)), std::ios::binary) << seed;
  }
}

std::string_view to_string_view(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

}  // namespace

extern "C" {

std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const std::span<char*> arguments(*argv, *argc);
  const auto targets = allot::fuzz::get_fuzz_targets();
  const auto found =
      std::ranges::find(targets, get_flag_value("--target=", arguments), &FuzzTarget::name);
  if (found == targets.end()) {
    const bool listing = std::ranges::count(arguments, std::string_view("--list")) > 0;
    if (!listing) std::cout << "give --target=NAME, one of:\n";
    for (const FuzzTarget* target : targets) std::cout << target->name << '\n';
    std::exit(listing ? 0 : 2);
  }
  selected_target = *found;
  allot::log_to_stderr();
  allot::set_log_level("error");
  const std::string_view directory = get_flag_value("--write-seeds=", arguments);
  if (!directory.empty()) write_seeds(directory);
  return 0;
}

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  selected_target->run(to_string_view(data, size));
  return 0;
}

std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size,
                                    unsigned seed) {
  if (selected_target->mutate == nullptr || seed % 2 == 0)
    return LLVMFuzzerMutate(data, size, max_size);
  return selected_target->mutate(to_string_view(data, size), seed)
      .copy(reinterpret_cast<char*>(data), max_size);
}
}
