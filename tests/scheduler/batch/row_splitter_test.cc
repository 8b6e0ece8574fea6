#include "scheduler/batch/input/row_splitter.h"

#include <gtest/gtest.h>

#include <bit>
#include <string>
#include <vector>

#include "tests/support/status_matchers.h"

namespace cistern {
namespace {

using namespace std::string_view_literals;
using ::testing::ElementsAre;

absl::StatusOr<std::vector<RowText>> Split(std::string_view file, size_t read_bytes = 4096,
                                           InputFormat format = InputFormat::kJson,
                                           int64_t max_bytes = 1000,
                                           std::string_view encoding = "UTF-8") {
  const auto read = [&] {
    const std::string bytes(file.substr(0, read_bytes));
    file.remove_prefix(bytes.size());
    return bytes;
  };
  ASSIGN_OR_RETURN(RowSplitter splitter, RowSplitter::Open(read, format, encoding));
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

std::string_view Utf16Name(std::endian order) {
  return order == std::endian::big ? "UTF-16BE" : "UTF-16LE";
}

// The file is read a byte at a time and all at once, which must give the same lines.
std::vector<std::string> LinesIn(std::string_view encoding, std::string_view file) {
  const auto read = [&](size_t read_bytes) {
    return Each(Split(file, read_bytes, InputFormat::kText, 1'000'000, encoding), &RowText::text);
  };
  std::vector<std::string> lines = read(file.size());
  EXPECT_EQ(read(1), lines);
  return lines;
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
      AsBytes(u"\uFEFF" + wide, std::endian::little),
      AsBytes(u"\uFEFF" + wide, std::endian::big)};
  for (const std::string& file : files) {
    for (size_t read_bytes = 1; read_bytes <= file.size(); ++read_bytes) {
      ASSERT_EQ(Each(Split(file, read_bytes), &RowText::digest), clean) << file << read_bytes;
    }
  }
  for (const std::endian order : {std::endian::little, std::endian::big}) {
    const std::string file = AsBytes(wide, order);
    for (size_t read_bytes = 1; read_bytes <= file.size(); ++read_bytes) {
      const auto rows = Split(file, read_bytes, InputFormat::kJson, 1000, Utf16Name(order));
      ASSERT_EQ(Each(rows, &RowText::digest), clean) << read_bytes;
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
  for (const std::string broken : {R"({"a": 1,)", R"({"a": [1})", R"({"a": 1]})",
                                   R"({"m": [{"a": 1, {}]},)", "oops", R"("text")", "}"}) {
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

TEST(RowSplitter, AMisquotedItemIsRefusedWhateverItsIndentation) {
  for (const std::string broken :
       {R"({"a": "x},)", R"({"m": [{"c": "x}]},)", R"({"a": "5" tall"},)", R"({"a": 1 "b": 2},)"}) {
    const auto rows = Split("[\n{\"b\":1},\n" + broken + "\n{\"c\":2}\n]");
    EXPECT_THAT(rows, FailsWith("item 2, which starts on line 3, has a stray or missing quote"));
  }
  EXPECT_THAT(Split("[\n{\n \"m\": [\n  {\"c\": \"x},\n  {}\n ]\n},\n{\"c\":2}\n]"),
              FailsWith("mend it near line 4"));
}

TEST(RowSplitter, AnItemThatLacksTwoBracesIsRefusedAndSwallowsNoOther) {
  EXPECT_THAT(Split(R"([{"body": {"a": 1, {"b": 2}, {"c": 3}])"),
              FailsWith("item 1, which starts on line 1, never ends"));
}

TEST(RowSplitter, Utf16WithoutAMarkNeedsItsEncodingNamed) {
  for (const std::endian order : {std::endian::little, std::endian::big}) {
    const std::string text = AsBytes(u"一只猫\n上\nПривет", order);
    EXPECT_THAT(LinesIn(Utf16Name(order), text), ElementsAre("一只猫", "上", "Привет"));
    EXPECT_THAT(Split(text, 4096, InputFormat::kText), FailsWith("--encoding UTF-16"));
    EXPECT_THAT(Split(AsBytes(u"{\"a\":1}\n", order), 1), FailsWith("--encoding UTF-16"));
  }
}

TEST(RowSplitter, AZeroByteInOneRowOfJsonIsLeftToThatRow) {
  EXPECT_THAT(Each(Split("{\"a\":\"\0\"}\n{}"sv), &RowText::number), ElementsAre(1, 2));
}

// The bytes are from Python's codecs.
TEST(RowSplitter, ANamedEncodingIsConverted) {
  EXPECT_THAT(LinesIn("windows-1252", "caf\xE9 \x80\r\nb"), ElementsAre("café €", "b"));
  EXPECT_THAT(LinesIn("latin1", "caf\xE9"), ElementsAre("café"));
  EXPECT_THAT(LinesIn("shift_jis", "\x95\x5C\x8E\xA6\nb"), ElementsAre("表示", "b"));
  EXPECT_THAT(LinesIn("ISO-2022-JP", "\x1B$BI=<(\x1B(B\nb"), ElementsAre("表示", "b"));
  EXPECT_THAT(LinesIn("cp1255", "\xF9\xEC\xE5\xED"), ElementsAre("\u05E9\u05DC\u05D5\u05DD"));
}

// The second byte of 表 is that of a backslash, and 0x818F is the full-width yen sign.
TEST(RowSplitter, ShiftJisKeepsBackslashesAndTildes) {
  EXPECT_THAT(LinesIn("Shift_JIS", "\x95\x5C\\n~\x81\x8F"), ElementsAre("表\\n~￥"));
  EXPECT_THAT(LinesIn("latin1", "\xA5\\"), ElementsAre("¥\\"));
}

TEST(RowSplitter, ARowThatGrowsInConversionIsWhole) {
  const auto rows = Split(std::string(20'000, '\x80'), 65536, InputFormat::kText, 60'000, "cp1252");
  std::string expected;
  for (int i = 0; i < 20'000; ++i) expected += "€";
  EXPECT_THAT(Each(rows, &RowText::text), ElementsAre(expected));
}

TEST(RowSplitter, AByteOrderMarkTakesPrecedenceOverTheNamedEncoding) {
  EXPECT_THAT(LinesIn("latin1", "\uFEFFcafé"), ElementsAre("café"));
  EXPECT_THAT(LinesIn("UTF-16LE", AsBytes(u"\uFEFFcafé", std::endian::big)), ElementsAre("café"));
}

// Stored row ids cover these texts: UTF-8 as it is, and one 0xFF for each bad unit of UTF-16.
TEST(RowSplitter, InvalidBytesStayInvalidAndSpoilOnlyTheirRow) {
  EXPECT_THAT(LinesIn("utf-8", "caf\xE9\nb"), ElementsAre("caf\xE9", "b"));
  EXPECT_THAT(LinesIn("UTF-16LE", "x\0\0\xD8\0\xD8\n\0\0\xDCy\0\n\0z\0\n\0z"sv),
              ElementsAre("x\xFF\xFF", "\xFFy", "z", "\xFF"));
  EXPECT_THAT(LinesIn("UTF-32LE", "\0\0\x11\0\n\0\0\0z\0\0\0"sv), ElementsAre("\xFF", "z"));
  EXPECT_THAT(LinesIn("cp1252", "x\x81y\nz"), ElementsAre("x\xFFy", "z"));
  EXPECT_THAT(LinesIn("shift_jis", "x\x95\nz\n\x95"), ElementsAre("x\xFF", "z", "\xFF"));
  EXPECT_THAT(LinesIn("cp949", "x\xA2\xE8\nz"), ElementsAre("x\xFF", "z"));
}

TEST(RowSplitter, AnUnknownEncodingIsRefused) {
  for (const std::string_view name : {"klingon", "", "-", "latin1//IGNORE"}) {
    EXPECT_THAT(Split("{}", 1, InputFormat::kJson, 1000, name), FailsWith("iconv -l")) << name;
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
