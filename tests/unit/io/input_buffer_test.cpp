#include "common/net/input_buffer.h"

#include <gtest/gtest.h>

#include <string>

namespace allot::test {
namespace {

TEST(InputBuffer, AccumulatesLargeBodyFromShortReads) {
  net::InputBuffer buffer;
  std::string sent;
  for (char fill_byte = 0; sent.size() < 4 * net::kMiB; ++fill_byte) {
    const std::span<char> free_space = buffer.prepare();
    ASSERT_GT(free_space.size(), 0);
    ASSERT_LE(free_space.size(), net::kMaxReadBytes);
    std::ranges::fill(free_space, fill_byte);
    buffer.commit(free_space.size());
    sent.append(free_space.size(), fill_byte);
  }
  EXPECT_TRUE(buffer.get_bytes() == sent);
}

}  // namespace
}  // namespace allot::test
