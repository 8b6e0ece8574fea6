#include "scheduler/batch/input/batch_input.h"

#include <gtest/gtest.h>

#include <fstream>
#include <string>
#include <vector>

#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

using ::testing::ElementsAre;

constexpr size_t kBlockBytes = 65536;  // As in block_checksums.cc.

absl::StatusOr<std::vector<std::string>> ReadRest(BatchInput& input) {
  std::vector<std::string> texts;
  while (true) {
    ASSIGN_OR_RETURN(const bool has_more, input.HasMoreRows());
    if (!has_more) return texts;
    ASSIGN_OR_RETURN(const std::optional<RowText> row, input.Next(3, [] { return false; }));
    if (row) texts.push_back(row->text);
  }
}

TEST(BatchInput, AppendedRowsAreReadAndThenCheckedWhereverTheFileEnded) {
  for (const size_t size : {size_t{9}, kBlockBytes - 1, kBlockBytes, kBlockBytes + 1}) {
    const TempDir dir;
    const std::string path = dir.path() / "in.txt";
    const std::string first = std::string(size - 1, 'a') + "\n";
    WriteFile(path, first);
    const auto input = BatchInput::Open(path, std::nullopt, "UTF-8").value();
    EXPECT_THAT(ReadRest(*input).value(), ElementsAre("aaa"));

    std::ofstream(path, std::ios::app) << "b\nc\n";
    EXPECT_THAT(ReadRest(*input).value(), ElementsAre("b", "c"));

    WriteFile(path, first + "b\nX\n");
    EXPECT_THAT(ReadRest(*input), FailsWith("the input was changed"));
  }
}

}  // namespace
}  // namespace cistern
