#include "common/model/gguf/gguf_file.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <string>
#include <vector>

#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace cistern {
namespace {

using testing::ElementsAre;
using testing::EndsWith;

template <typename... Numbers>
std::string GgufFields(Numbers... numbers) {
  return (std::string(reinterpret_cast<const char*>(&numbers), sizeof(numbers)) + ...);
}

std::string GgufText(const std::string& text) { return GgufFields(uint64_t{text.size()}) + text; }

class GgufFileTest : public testing::Test {
 protected:
  // Types have the numbers of the format's description.
  void Add(const std::string& key, uint32_t type, const std::string& value) {
    entries_ += GgufText(key) + GgufFields(type) + value;
    ++num_keys_;
  }

  void AddArray(const std::string& key, uint32_t type, uint64_t count, const std::string& values) {
    Add(key, 9, GgufFields(type, count) + values);
  }

  // It lists one F32 tensor of two rows and three columns.
  std::string Header() const {
    return "GGUF" + GgufFields(3U, uint64_t{1}, num_keys_) + entries_ + GgufText("t") +
           GgufFields(2U, uint64_t{3}, uint64_t{2}, 0U, uint64_t{0});
  }

  std::filesystem::path Write(const std::string& bytes) const {
    const std::filesystem::path path = dir_.path() / "a.gguf";
    std::ofstream(path, std::ios::binary) << bytes;
    return path;
  }

  GgufFile OpenHeader() const { return GgufFile::OpenStart(Write(Header())).value(); }

 private:
  TempDir dir_;
  std::string entries_;
  uint64_t num_keys_ = 0;
};

TEST_F(GgufFileTest, NumbersOfEveryWidthKeepTheirValues) {
  Add("0", 0, GgufFields(uint8_t{200}));
  Add("1", 1, GgufFields(int8_t{-100}));
  Add("2", 2, GgufFields(uint16_t{60000}));
  Add("3", 3, GgufFields(int16_t{-30000}));
  Add("4", 4, GgufFields(4'000'000'000U));
  Add("5", 5, GgufFields(-2'000'000'000));
  Add("6", 10, GgufFields(UINT64_MAX));
  Add("7", 11, GgufFields(INT64_MIN));
  Add("single", 6, GgufFields(0.25F));
  Add("double", 12, GgufFields(0.1));
  AddArray("flags", 7, 2, GgufFields(true, false));
  const GgufFile file = OpenHeader();

  std::vector<int64_t> integers(8);
  for (int i = 0; i < 8; ++i) integers[i] = file.Integer(std::to_string(i)).value();
  EXPECT_THAT(integers, ElementsAre(200, -100, 60000, -30000, 4'000'000'000, -2'000'000'000,
                                    INT64_MAX, INT64_MIN));
  EXPECT_EQ(file.Number("single").value(), 0.25);
  EXPECT_EQ(file.Number("double").value(), 0.1);
  EXPECT_EQ(file.Number("1").value(), -100);
  EXPECT_THAT(file.Integers("flags").value(), ElementsAre(1, 0));
  EXPECT_EQ(file.Integer("absent", 7).value(), 7);
  EXPECT_THAT(std::string(file.Integer("single", 7).status().message()),
              EndsWith("a.gguf: single must be one integer, but is one number"));
}

TEST_F(GgufFileTest, StringsAreWholeAcrossTheReadersBufferAndUpToTheLimit) {
  const std::vector<std::string> texts = {std::string(65500, 'a'), "", std::string(100, 'b'),
                                          std::string(kMaxGgufTextBytes, 'c'), "d"};
  std::string values;
  for (const std::string& text : texts) values += GgufText(text);
  AddArray("texts", 8, texts.size(), values);
  Add("long", 8, GgufText(std::string(kMaxGgufTextBytes + 1, 'e')));
  const GgufFile file = OpenHeader();

  std::vector<std::string> read;
  EXPECT_THAT(file.ForEachText("texts",
                               [&read](std::string_view text) {
                                 read.emplace_back(text);
                                 return absl::OkStatus();
                               }),
              IsOk());
  EXPECT_TRUE(read == texts);
  EXPECT_THAT(std::string(file.Text("long").status().message()),
              EndsWith("over the limit of 1048576"));
}

TEST_F(GgufFileTest, MoreIsAskedForOnlyWhileTheHeaderIsIncomplete) {
  AddArray("texts", 8, 2, GgufText("ab") + GgufText("c"));
  const std::string header = Header();
  const int64_t data_offset = RoundUp<int64_t>(std::ssize(header), 32);
  const int64_t whole_bytes = data_offset + 24;
  for (size_t size = 0; size < header.size(); ++size) {
    const std::filesystem::path path = Write(header.substr(0, size));
    EXPECT_TRUE(absl::IsOutOfRange(GgufFile::OpenStart(path, whole_bytes).status())) << size;
    EXPECT_TRUE(absl::IsInvalidArgument(GgufFile::Open(path).status())) << size;
  }
  const std::filesystem::path path = Write(header);
  const GgufTensor tensor = GgufFile::OpenStart(path, whole_bytes).value().header().tensors.at("t");
  EXPECT_THAT(tensor.shape, ElementsAre(2, 3));
  EXPECT_EQ(tensor.offset_bytes, data_offset);
  EXPECT_TRUE(absl::IsInvalidArgument(GgufFile::OpenStart(path, whole_bytes - 1).status()));
}

}  // namespace
}  // namespace cistern
