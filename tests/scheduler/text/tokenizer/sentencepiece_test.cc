// What the server needs of SentencePiece-style tokenizers. test_sentencepiece_parity.py has the
// ids.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "scheduler/text/text_stream.h"
#include "scheduler/text/tokenizer/tokenizer.h"
#include "tests/scheduler/text/tokenizer/sentencepiece_recipe.h"
#include "tests/support/status_matchers.h"

namespace cistern {
namespace {

using testing::ElementsAre;
using Tokens = std::vector<TokenId>;

constexpr TokenId kBos = SentencePieceRecipe::kBos;
constexpr TokenId kSpaceA = SentencePieceRecipe::kFirstPiece;
constexpr TokenId kSpace = kSpaceA + 1;
constexpr TokenId kA = kSpaceA + 2;

std::unique_ptr<Tokenizer> Build(bool add_dummy_prefix = true) {
  return SentencePieceRecipe{.pieces = {"▁a", "▁", "a"}, .add_dummy_prefix = add_dummy_prefix}
      .Build();
}

TEST(SentencePiece, AWholeTextLosesOnlyTheSpaceThatEncodingAdded) {
  const Tokens tokens = {kBos, kSpace, kSpaceA, kSpaceA};
  EXPECT_EQ(*Build()->Encode(" a a"), tokens);
  EXPECT_EQ(Build()->Decode(tokens, /*skip_special_tokens=*/true), " a a");
  EXPECT_EQ(Build(/*add_dummy_prefix=*/false)->Decode(tokens, true), "  a a");
}

TEST(SentencePiece, AStreamKeepsEverySpaceAndWaitsForWholeCharacters) {
  const auto tokenizer = Build();
  const TextRules rules(*tokenizer, {});
  TextStream stream(rules);
  std::vector<std::string> parts;
  for (const TokenId token : {kSpaceA, kBos, kSpaceA, kSpace, 0xC3, 0xA9, kSpaceA}) {
    stream.Append(token, parts.emplace_back());
  }
  EXPECT_THAT(parts, ElementsAre(" a", "", " a", " ", "", "é", " a"));
}

TEST(SentencePiece, AByteTokenIsRedundantOnlyBesideAnOrdinaryToken) {
  const auto tokenizer = Build();
  EXPECT_TRUE(tokenizer->IsRedundantByteToken('a'));
  EXPECT_TRUE(tokenizer->IsRedundantByteToken(' '));
  EXPECT_FALSE(tokenizer->IsRedundantByteToken('\n'));
  EXPECT_FALSE(tokenizer->IsRedundantByteToken(kA));
  EXPECT_FALSE(tokenizer->IsRedundantByteToken(kSpace));
}

TEST(SentencePiece, OnlyARunThatMergesCouldSpanIsTooLong) {
  const auto tokenizer = SentencePieceRecipe{.pieces = {"aa", "a", "b"}}.Build();
  EXPECT_THAT(tokenizer->Encode(std::string(kMaxWordBytes + 1, 'b')), IsOk());
  EXPECT_THAT(tokenizer->Encode(std::string(kMaxWordBytes + 1, 'a')), FailsWith("has a word of"));
}

TEST(SentencePiece, DecodersThatAStreamCannotFollowAreRefusedByName) {
  const auto load = [](std::string_view steps) {
    const std::string decoder = fmt::format(R"({{"type": "Sequence", "decoders": [{}]}})", steps);
    return Tokenizer::FromJson(MetaspaceRecipe{.decoder = decoder}.ToJson());
  };
  EXPECT_THAT(load(R"({"type": "Strip", "content": " ", "start": 1})"), FailsWith("Strip"));
  EXPECT_THAT(load(R"({"type": "Fuse"}, {"type": "Strip", "content": " ", "stop": 1})"),
              FailsWith("decoders[1].stop"));
  EXPECT_THAT(load(R"({"type": "Replace", "pattern": {"Regex": "a+"}, "content": " "})"),
              FailsWith("decoders[0].pattern"));
  EXPECT_THAT(load(R"({"type": "Fuse"}, {"type": "ByteFallback"})"), FailsWith("ByteFallback"));
  EXPECT_THAT(load(""), FailsWith("decoder"));
}

}  // namespace
}  // namespace cistern
