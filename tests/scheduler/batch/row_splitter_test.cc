#include "scheduler/batch/input/row_splitter.h"

#include <gtest/gtest.h>

#include <bit>
#include <string>
#include <vector>

#include "tests/support/status_matchers.h"

namespace cistern {
namespace {

using ::testing::ElementsAre;

absl::StatusOr<std::vector<RowText>> Split(std::string_view file, size_t read_bytes = 4096,
                                           InputFormat format = InputFormat::kJson,
                                           int64_t max_bytes = 1000) {
  const auto read = [&] {
    const std::string bytes(file.substr(0, read_bytes));
    file.remove_prefix(bytes.size());
    return bytes;
  };
  ASSIGN_OR_RETURN(RowSplitter splitter, RowSplitter::Open(read, format));
  std::vector<RowText> rows;
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<RowText> row, splitter.Next(max_bytes));
    if (!row) return rows;
    rows.push_back(*row);
  }
}

template <typename T>
std::vector<T> Each(const absl::StatusOr<std::vector<RowText>>& rows, T RowText::* field) {
  EXPECT_THAT(rows, IsOk());
  std::vector<T> values;
  for (const RowText& row : rows.value_or(std::vector<RowText>())) values.push_back(row.*field);
  return values;
}

std::string AsBytes(std::u16string_view text, std::endian order) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(order == std::endian::big ? unit >> 8 : unit & 0xFF);
    bytes += static_cast<char>(order == std::endian::big ? unit & 0xFF : unit >> 8);
  }
  return bytes;
}

TEST(RowSplitter, EveryWayOfSavingGivesTheSameDigestsWhereverReadsEnd) {
  const auto clean = Each(Split("{\"a\":\"é 😀\\\"]\"}\n{\"b\":[1,{}]}\n"), &RowText::digest);
  ASSERT_EQ(clean.size(), 2);
  const std::u16string wide = u"{\"a\":\"é 😀\\\"]\"}\r\n{\"b\":[1,{}]}";
  const std::vector<std::string> files = {
      "\uFEFF{\"a\":\"é 😀\\\"]\"}\r\n\r\n\uFEFF \t{\"b\": [1, {}]}\u00A0\r\n\x1A",
      "{\"a\":\"é 😀\\\"]\"}\r{\"b\":[1,{}]}\r",
      "[{\"a\":\"é 😀\\\"]\"},{\"b\":[1,{}]}]",
      "\n[\n{\n\"a\": \"é 😀\\\"]\"\n},\n{\n\"b\": [\n1,\n{}\n]\n},\n]\n",
      "{\n  \"a\": \"é 😀\\\"]\"\n}\n{\n  \"b\": [1, {}]\n}\n",
      "{\"a\":\n\"é 😀\\\"]\"}\n{\"b\": [1,\n {}]}\n",
      "[{\"a\":\"é 😀\\\"]\"}]\n{\"b\":[1,{}]}\n",
      AsBytes(wide, std::endian::little),
      AsBytes(wide, std::endian::big),
      AsBytes(u"\uFEFF" + wide, std::endian::little),
      AsBytes(u"\uFEFF" + wide, std::endian::big)};
  for (const std::string& file : files) {
    for (size_t read_bytes = 1; read_bytes <= file.size(); ++read_bytes) {
      ASSERT_EQ(Each(Split(file, read_bytes), &RowText::digest), clean) << file << read_bytes;
    }
  }
}

TEST(RowSplitter, SpacesInsideAPromptChangeTheDigest) {
  const auto json = Each(Split("{\"a\":\"x y\"}\n{\"a\":\"xy\"}"), &RowText::digest);
  EXPECT_NE(json.at(0), json.at(1));
  const auto text = Each(Split("x y\nxy\n x y ", 9, InputFormat::kText), &RowText::digest);
  EXPECT_NE(text.at(0), text.at(1));
  EXPECT_EQ(text.at(0), text.at(2));
}

TEST(RowSplitter, LinesAreCountedAsAnEditorDoes) {
  EXPECT_THAT(Each(Split("\r\na\r\n\r\nb\rc\u2028d\n\ne", 1, InputFormat::kText), &RowText::line),
              ElementsAre(2, 4, 5, 7));
}

TEST(RowSplitter, ALongRowIsCutAndKeepsItsSizeAndDigest) {
  const std::string file = std::string(100, 'x') + "  \ny";
  const auto cut = Split(file, 7, InputFormat::kText, /*max_bytes=*/3);
  EXPECT_THAT(Each(cut, &RowText::text), ElementsAre("xxx", "y"));
  EXPECT_THAT(Each(cut, &RowText::num_bytes), ElementsAre(100, 1));
  EXPECT_EQ(Each(cut, &RowText::digest),
            Each(Split(file, 7, InputFormat::kText), &RowText::digest));
}

TEST(RowSplitter, ABrokenItemSpoilsNoOther) {
  for (const std::string broken :
       {R"({"a": 1,)", R"({"a": "x},)", R"({"a": [1})", R"({"a": 1]})", R"({"m": [{"c": "x}]},)",
        R"({"a": "5" tall"},)", "{\n \"m\": [\n  {\"c\": \"x},\n  {}\n ]\n},", "oops", R"("text")",
        "}"}) {
    const auto texts = Each(Split("[\n{\"b\":1},\n" + broken + "\n{\"c\":2}\n]"), &RowText::text);
    ASSERT_EQ(texts.size(), 3) << broken;
    EXPECT_EQ(texts.front(), R"({"b":1})") << broken;
    EXPECT_EQ(texts.back(), R"({"c":2})") << broken;
  }
}

TEST(RowSplitter, AMisquotedItemThatSharesItsLineIsRefusedAndSwallowsNoOther) {
  EXPECT_THAT(Split(R"([{"a":1},{"a":"5" tall"},{"a":"b"},{"a":"6" tall"},{"a":"e"}])"),
              FailsWith("item 2, which starts on line 1, has a stray or missing quote"));
}

TEST(RowSplitter, Utf16WithoutAMarkIsKnownInAnyScript) {
  for (const std::endian order : {std::endian::little, std::endian::big}) {
    EXPECT_THAT(Each(Split(AsBytes(u"一只猫\n上\nПривет", order), 4096, InputFormat::kText),
                     &RowText::text),
                ElementsAre("一只猫", "上", "Привет"));
  }
}

TEST(RowSplitter, ALastItemWithoutItsBraceEndsWithTheArray) {
  EXPECT_THAT(Each(Split(R"([{"a":[1]}, 7, {"b":2 ])"), &RowText::text),
              ElementsAre(R"({"a":[1]})", "7", R"({"b":2 ])"));
}

TEST(RowSplitter, ABadFirstLineDoesNotDecideTheFormat) {
  for (const std::string first : {"[1, 2]", "[INFO] begun", "{", "a,b", R"(["a"])"}) {
    EXPECT_THAT(Each(Split(first + "\n{\"b\":1}\n", 1), &RowText::text),
                ElementsAre(first, R"({"b":1})"));
  }
}

TEST(RowSplitter, AnArrayThatIsCutShortIsRefused) {
  const std::string file = R"([{"a":[1]}, {"b":"]"}])";
  for (size_t size = 1; size < file.size(); ++size) {
    EXPECT_THAT(Split(file.substr(0, size)), FailsWith("cut short")) << size;
  }
}

}  // namespace
}  // namespace cistern
