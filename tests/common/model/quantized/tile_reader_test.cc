#include "common/model/quantized/tile_reader.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <vector>

#include "common/units.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

class TileReaderTest : public ::testing::Test {
 protected:
  static constexpr int kNumItems = 1 << 18;

  // The grid starts at the second number, and ends with the file.
  TileReaderTest() {
    std::vector<int> numbers(kNumItems + 1);
    std::iota(numbers.begin(), numbers.end(), -1);
    const std::filesystem::path path = dir_.path() / "grid";
    WriteFile(path,
              {reinterpret_cast<const char*>(numbers.data()), std::span(numbers).size_bytes()});
    files_ = InputFile::OpenAll({&path, 1}).value();
  }

  static StoredGrid GridOf(int items_per_line) {
    return {
        .offset_bytes = sizeof(int), .item_bytes = sizeof(int), .items_per_line = items_per_line};
  }

  void ExpectCovered(int items_per_line, IndexRange lines, IndexRange items, int step) const {
    std::vector<bool> seen(kNumItems);
    int num_right = 0;
    const auto visit = [&](const GridTile& tile) {
      EXPECT_TRUE(tile.lines.size() % step == 0 || tile.lines.end == lines.end);
      EXPECT_LE(tile.lines.size() * tile.line_stride, 128 * kKiB);
      EXPECT_TRUE(tile.lines.first >= lines.first && tile.lines.end <= lines.end &&
                  tile.items.first >= items.first && tile.items.end <= items.end);
      for (int line = tile.lines.first; line < tile.lines.end; ++line) {
        for (int item = tile.items.first; item < tile.items.end; ++item) {
          const int index = (line * items_per_line) + item;
          num_right +=
              static_cast<int>(!seen[index] && LoadNumber<int>(tile.At(line, item)) == index);
          seen[index] = true;
        }
      }
    };
    ASSERT_THAT(ForEachTile(files_, GridOf(items_per_line), lines, items, step, visit), IsOk());
    EXPECT_EQ(num_right, lines.size() * items.size()) << items_per_line << " items in a line";
  }

  TempDir dir_;
  std::vector<InputFile> files_;
};

TEST_F(TileReaderTest, TilesCoverTheRectangleOnce) {
  ExpectCovered(1, {5, kNumItems}, {0, 1}, 1);
  ExpectCovered(256, {0, 1024}, {7, 200}, 32);      // Short gaps, which are read too.
  ExpectCovered(1024, {3, 256}, {1000, 1024}, 16);  // Long gaps.
  ExpectCovered(4096, {0, 64}, {1, 4096}, 32);      // A tile is narrower than the rectangle.
  ExpectCovered(1 << 16, {1, 4}, {0, 1 << 16}, 1);  // A line is longer than the buffer.
}

TEST_F(TileReaderTest, FileThatHasShrunkIsAnError) {
  EXPECT_THAT(ForEachTile(files_, GridOf(256), {1000, 1025}, {0, 256}, 1, [](const GridTile&) {}),
              FailsWith("grid: cut short"));
}

}  // namespace
}  // namespace cistern
