// Holds a tokenizer to the memory that it is planned for, by counting what passes through operator
// new.
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "scheduler/text/tokenizer/tokenizer.h"
#include "tests/scheduler/text/tokenizer/sentencepiece_recipe.h"
#include "tests/scheduler/text/tokenizer/tokenizer_recipe.h"
#include "tests/support/heap_use.h"

namespace cistern {
namespace {

// With no room for a result, all that Encode holds is working memory. It gives up only after it has
// merged the first word, which here is the whole text.
template <typename Recipe = TokenizerRecipe>
void ExpectWithinBound(const Recipe& recipe, std::string_view unit, int count) {
  const auto tokenizer = recipe.Build();
  std::string text;
  for (int i = 0; i < count; ++i) text += unit;

  const int64_t before = Heap().peak_bytes = Heap().live_bytes;
  const absl::Status status =
      tokenizer->Encode(text, {.add_special_tokens = false, .max_tokens = 0}).status();
  const int64_t used = Heap().peak_bytes - before;
  EXPECT_EQ(MessageOf(status), "the text has more than 0 tokens");
  EXPECT_GT(used, 12 * std::ssize(text));
  EXPECT_LE(used, EncodeWorkingBytes(text.size()));
}

TEST(EncodeMemory, LongestWordStaysWithinTheBound) {
  ExpectWithinBound({.merges = {{"a", "a"}, {"aa", "aa"}}}, "a", kMaxWordBytes);
}

TEST(EncodeMemory, EveryCopyAtOnceStaysWithinTheBound) {
  // U+1D160 triples when it is composed.
  ExpectWithinBound({.normalizer = R"({"type": "Sequence",
                         "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]})",
                     .pre_tokenizer = R"({"type": "Sequence", "pretokenizers": [
                         {"type": "ByteLevel", "add_prefix_space": true, "use_regex": false},
                         {"type": "WhitespaceSplit"}]})"},
                    "\U0001D160", 20000);
}

TEST(EncodeMemory, ARunOfMarksStaysWithinTheBound) {
  ExpectWithinBound({.normalizer = R"({"type": "NFC"})"}, "\u0301\u0316", 100000);
}

// Marking triples a run of spaces, and no cut can be made in it.
TEST(EncodeMemory, ARunOfSpacesStaysWithinTheBound) {
  const std::vector<std::string> pieces = {"▁", "▁▁"};
  constexpr int kCount = kMaxWordBytes / 3 - 1;
  ExpectWithinBound(SentencePieceRecipe{.pieces = pieces}, " ", kCount);
  ExpectWithinBound(MetaspaceRecipe{.normalizer = R"({"type": "Lowercase"})"}, " ", kCount);
  ExpectWithinBound(SentencePieceRecipe{}, " ", 50000);  // Each falls back to three tokens.
}

TEST(TokenizerMemory, IsNoMoreThanItReports) {
  SentencePieceRecipe recipe;
  for (int number = 0; number < 30000; ++number) recipe.pieces.push_back(std::to_string(number));
  for (int number = 0; number < 3000; ++number) {
    recipe.user_defined.push_back(fmt::format("<a piece that is reserved for {}>", number));
  }
  const int64_t before = Heap().live_bytes;
  const auto tokenizer = recipe.Build();
  const int64_t used = Heap().live_bytes - before;
  EXPECT_LE(used, tokenizer->memory_bytes());
  EXPECT_GT(used, tokenizer->memory_bytes() / 2);
}

}  // namespace
}  // namespace cistern
