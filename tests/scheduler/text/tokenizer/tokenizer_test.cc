#include "scheduler/text/tokenizer/tokenizer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "tests/scheduler/text/tokenizer/tokenizer_recipe.h"

namespace cistern {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Tokens = std::vector<TokenId>;

Tokens BytesOf(std::string_view text) {
  Tokens tokens;
  for (const uint8_t byte : text) tokens.push_back(byte);
  return tokens;
}

std::string RefusalOf(std::string_view json) {
  const absl::Status status = Tokenizer::FromJson(json).status();
  EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument) << status;
  return std::string(MessageOf(status));
}

std::string RefusalOf(const TokenizerRecipe& recipe) { return RefusalOf(recipe.ToJson()); }

constexpr const char* kMarkers = R"([{"content": "<s>", "special": true},
                                     {"content": "<think>", "special": false}])";
constexpr TokenId kBos = 256;
constexpr TokenId kThink = 257;
constexpr const char* kAddBos = R"({"type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
    "special_tokens": {"<s>": {"ids": [256]}}})";

TEST(Tokenizer, MergesByRankThenFromTheLeft) {
  const auto tokenizer = TokenizerRecipe{.merges = {{"b", "c"}, {"a", "b"}, {"a", "a"}}}.Build();
  EXPECT_THAT(*tokenizer->Encode("abc"), ElementsAre('a', 256));
  EXPECT_THAT(*tokenizer->Encode("aaa"), ElementsAre(258, 'a'));
  EXPECT_THAT(*tokenizer->Encode(""), IsEmpty());
}

TEST(Tokenizer, TakesATokenThatMergingMissesOnlyWithIgnoreMerges) {
  TokenizerRecipe recipe{.merges = {{"b", "c"}, {"a", "b"}, {"ab", "c"}}};
  EXPECT_THAT(*recipe.Build()->Encode("abc"), ElementsAre('a', 256));
  recipe.model_settings = R"("ignore_merges": true)";
  EXPECT_THAT(*recipe.Build()->Encode("abc"), ElementsAre(258));
}

TEST(Tokenizer, WordThatSpellsATokenEncodesTheSameEveryTime) {
  const auto tokenizer = TokenizerRecipe{.merges = {{"b", "c"}, {"a", "b"}, {"ab", "c"}}}.Build();
  for (int time = 0; time < 3; ++time) {
    EXPECT_THAT(*tokenizer->Encode("ab"), ElementsAre(257));
    EXPECT_THAT(*tokenizer->Encode("abc"), ElementsAre('a', 256));
  }
}

TEST(Tokenizer, TextThatHasItsOwnBosGetsNoSecond) {
  const auto tokenizer =
      TokenizerRecipe{.added_tokens = kMarkers, .post_processor = kAddBos}.Build();
  EXPECT_THAT(*tokenizer->Encode("a"), ElementsAre(kBos, 'a'));
  EXPECT_THAT(*tokenizer->Encode("<s>a", {.add_special_tokens = false}), ElementsAre(kBos, 'a'));
}

TEST(Tokenizer, SpecialTokenThatOverlapsALiteralRangeStaysText) {
  const auto tokenizer = TokenizerRecipe{.added_tokens = kMarkers}.Build();
  const auto encode = [&](std::string_view text, std::vector<ByteRange> literal) {
    return *tokenizer->Encode(text, {.literal = literal});
  };
  EXPECT_THAT(encode("<s><s><s>", {{3, 6}}), ElementsAre(kBos, '<', 's', '>', kBos));
  EXPECT_EQ(encode("<s><s>", {{2, 4}}), BytesOf("<s><s>"));
  EXPECT_THAT(encode("<s>", {{1, 1}}), ElementsAre(kBos));
  EXPECT_THAT(encode("<think>", {{0, 7}}), ElementsAre(kThink));
}

TEST(Tokenizer, NormalizingCannotMakeASpecialTokenOfLiteralText) {
  const auto tokenizer =
      TokenizerRecipe{
          .added_tokens = R"([{"content": "<s>", "special": true, "normalized": true}])",
          .normalizer = R"({"type": "NFKC"})"}
          .Build();
  const std::string disguised = "\uFF1Cs\uFF1E";
  EXPECT_THAT(*tokenizer->Encode(disguised), ElementsAre(kBos));

  const std::vector<ByteRange> literal = tokenizer->FindSpecialTokens(disguised);
  EXPECT_THAT(literal, ElementsAre(ByteRange{0, disguised.size()}));
  EXPECT_THAT(*tokenizer->Encode(disguised + "<s>", {.literal = literal}),
              ElementsAre('<', 's', '>', kBos));
}

TEST(Tokenizer, FindsOverlappingSpecialTokensAsOnePlace) {
  const auto tokenizer = TokenizerRecipe{.added_tokens = R"([{"content": "aba", "special": true},
                                                             {"content": "xy"}])"}
                             .Build();
  EXPECT_THAT(tokenizer->FindSpecialTokens("ababa xy aba"),
              ElementsAre(ByteRange{0, 5}, ByteRange{9, 12}));
}

TEST(Tokenizer, DescribesItsTokens) {
  const auto tokenizer = TokenizerRecipe{.merges = {{" ", "a"}}, .added_tokens = kMarkers}.Build();
  EXPECT_EQ(tokenizer->vocab_size(), 259);
  EXPECT_EQ(tokenizer->max_token_bytes(), 7);
  EXPECT_EQ(tokenizer->FindToken("Ġa"), 256);
  EXPECT_EQ(tokenizer->FindToken("<s>"), 257);
  EXPECT_EQ(tokenizer->FindToken(" a"), std::nullopt);
  EXPECT_EQ(tokenizer->FindToken("\xF0"), std::nullopt);
  EXPECT_EQ(tokenizer->TokenBytes(256), " a");
  EXPECT_EQ(tokenizer->TokenBytes(0xFF), "\xFF");
  EXPECT_TRUE(tokenizer->IsSpecial(257));
  EXPECT_FALSE(tokenizer->IsSpecial(258));
}

TEST(Tokenizer, UnknownIdsHaveNoText) {
  EXPECT_EQ(TokenizerRecipe().Build()->Decode(Tokens{-1, 'a', 256, 1 << 30}, false), "a");
}

TEST(Tokenizer, RefusesInvalidUtf8) {
  EXPECT_EQ(TokenizerRecipe().Build()->Encode("a\xC3").status().code(),
            absl::StatusCode::kInvalidArgument);
}

TEST(Tokenizer, CountsAddedTokensTowardsMaxTokens) {
  const auto tokenizer =
      TokenizerRecipe{.added_tokens = kMarkers, .post_processor = kAddBos}.Build();
  EXPECT_TRUE(tokenizer->Encode("a b<s>", {.max_tokens = 5}).ok());
  EXPECT_TRUE(absl::IsOutOfRange(tokenizer->Encode("a b<s>", {.max_tokens = 4}).status()));
}

TEST(Tokenizer, RefusesAWordOverTheLimit) {
  const auto tokenizer = TokenizerRecipe().Build();
  EXPECT_TRUE(tokenizer->Encode(std::string(kMaxWordBytes, 'a')).ok());
  EXPECT_TRUE(absl::IsOutOfRange(tokenizer->Encode(std::string(kMaxWordBytes + 1, 'a')).status()));
}

TEST(Tokenizer, RefusesATextThatNormalizingBlowsUp) {
  std::string text;
  for (int i = 0; i < 1000; ++i) text += "\uFDFA";
  const auto tokenizer = TokenizerRecipe{.normalizer = R"({"type": "NFKC"})"}.Build();
  EXPECT_TRUE(absl::IsOutOfRange(tokenizer->Encode(text).status()));
}

TEST(Tokenizer, APatternThatBacktracksWithoutEndIsAnError) {
  const auto tokenizer = TokenizerRecipe{.pre_tokenizer = SplitThenBytes("(a|aa)+$")}.Build();
  EXPECT_TRUE(absl::IsOutOfRange(tokenizer->Encode(std::string(100, 'a') + "b").status()));
}

TEST(TokenizerFile, MayStartWithAByteOrderMark) {
  EXPECT_TRUE(Tokenizer::FromJson("\uFEFF" + TokenizerRecipe().ToJson()).ok());
}

TEST(TokenizerFile, MissingFileIsNamed) {
  const absl::Status status = Tokenizer::Load("/nonexistent/tokenizer.json").status();
  EXPECT_TRUE(absl::IsNotFound(status));
  EXPECT_THAT(std::string(MessageOf(status)), HasSubstr("/nonexistent/tokenizer.json"));
}

TEST(TokenizerFile, UnknownStepsAreRefusedByName) {
  EXPECT_EQ(RefusalOf({.normalizer = R"({"type": "Sequence",
                           "normalizers": [{"type": "NFC"}, {"type": "Precompiled"}]})"}),
            R"(normalizer.normalizers[1].type = "Precompiled" is not supported)");
  EXPECT_THAT(RefusalOf({.pre_tokenizer = R"({"type": "UnicodeScripts"})"}), HasSubstr("Scripts"));
  EXPECT_THAT(RefusalOf({.pre_tokenizer = R"({"type": "Digits"})"}), HasSubstr("ByteLevel"));
  EXPECT_THAT(RefusalOf({.post_processor = R"({"type": "Novel"})"}), HasSubstr("Novel"));
  EXPECT_THAT(RefusalOf({.decoder = R"({"type": "WordPiece"})"}), HasSubstr("WordPiece"));
}

TEST(TokenizerFile, OtherModelsAreRefusedByName) {
  EXPECT_THAT(RefusalOf(R"({"model": {"vocab": [["a", -1.5]], "type": "Unigram"}})"),
              HasSubstr("Unigram"));
  EXPECT_THAT(RefusalOf({.model_settings = R"("byte_fallback": true)"}),
              HasSubstr("byte_fallback"));
  EXPECT_THAT(RefusalOf({.model_settings = R"("dropout": 0.1)"}), HasSubstr("dropout"));
  EXPECT_THAT(RefusalOf({.model_settings = R"("end_of_word_suffix": "</w>")"}), HasSubstr("</w>"));
}

TEST(TokenizerFile, PatternsThatWouldMeanSomethingElseAreRefused) {
  const auto refusal = [](std::string_view regex) {
    return RefusalOf({.pre_tokenizer = SplitThenBytes(regex)});
  };
  EXPECT_THAT(refusal("[a-z&&b]"), HasSubstr("&&"));
  EXPECT_THAT(refusal("a{1,3}+"), HasSubstr("{1,3}+"));
  EXPECT_THAT(refusal(R"(\\h)"), HasSubstr(R"(\h)"));
  EXPECT_THAT(refusal("(?m:.)"), HasSubstr("flag"));
  EXPECT_THAT(refusal("(a"), HasSubstr("pretokenizers[0].pattern: the pattern is not valid"));
}

TEST(TokenizerFile, BrokenFilesAreRefusedWithTheCause) {
  const auto model = [](std::string_view members) {
    return RefusalOf(fmt::format(R"({{"model": {{{}}}}})", members));
  };
  EXPECT_THAT(RefusalOf(R"({"model": )"), HasSubstr("not valid JSON"));
  EXPECT_THAT(RefusalOf("[]"), HasSubstr("object"));
  EXPECT_THAT(RefusalOf(std::string(100000, '[')), HasSubstr("nested"));
  EXPECT_THAT(model(""), HasSubstr("no tokens"));
  EXPECT_THAT(model(R"("vocab": {"a": -1})"), HasSubstr("model.vocab must"));
  EXPECT_THAT(model(R"("vocab": {"a": 4000000000})"), HasSubstr("model.vocab must"));
  EXPECT_THAT(model(R"("vocab": {"a": 0, "b": 0})"), HasSubstr("id 0 twice"));
  EXPECT_THAT(model(R"("vocab": {"a": 0, "a": 1})"), HasSubstr("twice"));
  EXPECT_THAT(model(R"("vocab": {"a": 0}, "merges": ["a a"])"), HasSubstr("model.merges[0]"));
  EXPECT_THAT(model(R"("vocab": {"a": 0}, "merges": [["a"]])"), HasSubstr("pairs"));
  EXPECT_THAT(model(R"("vocab": {"a": 0}, "unk_token": "?")"), HasSubstr("unk_token"));
  EXPECT_THAT(RefusalOf({.added_tokens = R"([{"content": 1}])"}),
              HasSubstr("added_tokens[0].content must be a string"));
  EXPECT_THAT(RefusalOf({.post_processor = kAddBos}), HasSubstr("not in the vocabulary"));
}

}  // namespace
}  // namespace cistern
