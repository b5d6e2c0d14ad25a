#include "agent/runtime/ledger_file.h"

#include <gmock/gmock.h>

#include <fstream>

#include "common/meter/meter.h"
#include "tests/support/temp_dir.h"

namespace allot::agent::runtime {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

LedgerRecord make_record(std::uint64_t sequence, std::int64_t charge) {
  return {
      .adjustment =
          {{7, sequence}, 0, "pro", Tokens(charge), Tokens(2), {{Tokens(3), kUnknownSpendTime}}},
      .budget = "api",
      .budget_id = 4,
      .key = std::string("a\0\xff", 3),
      .updated_at = WallTime(std::chrono::seconds(5)),
      .deferred_refund = Tokens(1)};
}

LedgerRecord make_erasure(std::uint64_t sequence) {
  return {.adjustment = {.id = {7, sequence}}, .erased = true};
}

class LedgerFileTest : public testing::Test {
 protected:
  LedgerFileTest() { std::filesystem::create_directory(directory_); }

  test::TempDir temporary_;
  std::filesystem::path directory_ = temporary_.get_path("data");
  std::filesystem::path first_path_ = directory_ / "0000000000000001.ledger";
};

TEST_F(LedgerFileTest, IsAdoptedOnceAndOnlyAfterItsProcessEnds) {
  std::optional<LedgerFile> first(std::in_place, directory_, 1);
  first->save_changes({make_record(1, 10), make_record(2, 20)});
  first->save_changes({make_erasure(1), make_record(2, 25)});
  LedgerFile second(directory_, 2);
  EXPECT_THAT(second.adopt_orphans(), IsEmpty());
  first.reset();
  EXPECT_THAT(second.adopt_orphans(), ElementsAre(make_record(2, 25)));
  EXPECT_THAT(LedgerFile(directory_, 3).adopt_orphans(), IsEmpty());
  second.save_changes({make_erasure(2)});
  EXPECT_TRUE(std::filesystem::is_empty(directory_));
}

TEST_F(LedgerFileTest, StaysSmallUnderRepeatedChanges) {
  LedgerFile file(directory_, 1);
  for (int count = 0; count < 40; ++count)
    file.save_changes(std::vector(1000, make_record(1, count)));
  EXPECT_LT(std::filesystem::file_size(first_path_), 500'000U);
}

TEST_F(LedgerFileTest, FailedSaveIsRetriedByNextSave) {
  {
    LedgerFile file(directory_, 1);
    std::filesystem::remove(directory_);
    EXPECT_THROW(file.save_changes({make_record(1, 10)}), std::system_error);
    std::filesystem::create_directory(directory_);
    file.save_changes({});
  }
  EXPECT_THAT(LedgerFile(directory_, 2).adopt_orphans(), ElementsAre(make_record(1, 10)));
}

TEST_F(LedgerFileTest, CorruptFileIsNotDeleted) {
  std::ofstream(first_path_) << "allot-agent-ledger 2\n";
  EXPECT_THAT(LedgerFile(directory_, 2).adopt_orphans(), IsEmpty());
  EXPECT_TRUE(std::filesystem::exists(first_path_));
}

TEST(LedgerCodec, IgnoresOnlyAnIncompleteLastBatch) {
  const std::string batch = encode_ledger_batch(std::array{make_record(1, 10)});
  const std::string file = std::string(kLedgerHeader) + batch;
  for (std::size_t size = 0; size < batch.size(); ++size)
    EXPECT_THAT(decode_ledger_file(file + batch.substr(0, size)), ElementsAre(make_record(1, 10)));
  std::string damaged = file + batch;
  damaged[file.size() - 1] ^= 1;
  EXPECT_THROW(decode_ledger_file(damaged), std::runtime_error);
}

}  // namespace
}  // namespace allot::agent::runtime
