#include <gtest/gtest.h>

#include "tests/fuzz/fuzz_target.h"

namespace allot::fuzz {
namespace {

class FuzzTargetTest : public testing::TestWithParam<std::size_t> {};

TEST_P(FuzzTargetTest, SeedsAreValidAndEmptyInputIsNot) {
  const FuzzTarget& target = *get_fuzz_targets()[GetParam()];
  const SeedCorpus seeds = target.make_seeds();
  ASSERT_FALSE(seeds.empty());
  for (const std::string& seed : seeds) EXPECT_TRUE(target.run(seed)) << seed;
  EXPECT_FALSE(target.run(""));
}

INSTANTIATE_TEST_SUITE_P(, FuzzTargetTest,
                         testing::Range<std::size_t>(0, get_fuzz_targets().size()),
                         [](const auto& test) {
                           return std::string(get_fuzz_targets()[test.param]->name);
                         });

}  // namespace
}  // namespace allot::fuzz
