#include "coordinator/ctl/value_parser.h"

#include <stdexcept>

#include "tests/fuzz/fuzz_target.h"

namespace allot::fuzz {
namespace {

// Also covers counts, which are parsed as part of a rate.
bool fuzz_rate(std::string_view input) try {
  const std::int64_t limit = ctl::parse_rate(input).limit;
  require_true(limit >= 0 && Tokens(limit) <= kMaxTokens, "a count is 0 to 10^15");
  return true;
} catch (const std::invalid_argument&) {
  return false;
}

bool fuzz_duration(std::string_view input) try {
  const auto duration = ctl::parse_duration("a time", std::string(input));
  require_true(duration.count() >= 0 && duration <= std::chrono::days(366), "a time is 0 to 366 d");
  return true;
} catch (const std::invalid_argument&) {
  return false;
}

bool fuzz_value_parser(std::string_view input) {
  const bool is_rate = fuzz_rate(input);
  return fuzz_duration(input) || is_rate;
}

SeedCorpus make_value_parser_seeds() {
  return {"0", "1,000", "2.5k", "1000000G", " 2M / min", "500ms", "1.5h"};
}

}  // namespace

const FuzzTarget kValueParserTarget{"amount", fuzz_value_parser, make_value_parser_seeds};

}  // namespace allot::fuzz
