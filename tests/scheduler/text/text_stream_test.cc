#include "scheduler/text/text_stream.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <optional>
#include <string>
#include <vector>

#include "common/utf8.h"
#include "tests/scheduler/text/tokenizer/tokenizer_recipe.h"

namespace cistern {
namespace {

using testing::ElementsAre;
using Tokens = std::vector<TokenId>;

enum : TokenId { kAb = 256, kAba, kBb, kEuroStart, kEuroEndThenA, kEnd };

const Tokenizer& TestTokenizer() {
  static const auto tokenizer =
      TokenizerRecipe{
          .merges = {{"a", "b"}, {"ab", "a"}, {"b", "b"}, {"\xE2", "\x82"}, {"\xAC", "a"}},
          .added_tokens = R"([{"content": "<end>", "special": true}])"}
          .Build();
  return *tokenizer;
}

struct Streamed {
  std::vector<std::string> parts;  // One for each token that was taken, then the flush.
  std::optional<std::string> stop;
};

Streamed Stream(const Tokens& tokens, const TextOptions& options = {}) {
  const TextRules rules(TestTokenizer(), options);
  TextStream stream(rules);
  Streamed result;
  for (const TokenId token : tokens) {
    if (stream.Append(token, result.parts.emplace_back())) break;
  }
  stream.Flush(result.parts.emplace_back());
  result.stop = stream.stop_string();
  return result;
}

TEST(Utf8, RefusesOverlongFormsSurrogatesAndValuesPastTheLast) {
  EXPECT_TRUE(IsValidUtf8("a\u0080\u07FF\u0800\uD7FF\uE000\U00010000\U0010FFFF"));
  for (const char* bytes : {"\x80", "\xC1\xBF", "\xE0\x9F\xBF", "\xED\xA0\x80", "\xF0\x8F\xBF\xBF",
                            "\xF4\x90\x80\x80", "\xF5\x80\x80\x80", "\xE2\x82"}) {
    EXPECT_FALSE(IsValidUtf8(bytes)) << testing::PrintToString(bytes);
  }
}

TEST(Utf8, ReplacesEachBrokenCharacterOnce) {
  EXPECT_EQ(ToValidUtf8("x\xF1\x80\x80\xE1\x80\xC2y\x80\xBFz\xE2"),
            "x\uFFFD\uFFFD\uFFFDy\uFFFD\uFFFDz\uFFFD");
}

TEST(TextStream, HoldsACharacterUntilItIsWhole) {
  EXPECT_THAT(Stream({kEuroStart, kEuroEndThenA}).parts, ElementsAre("", "€a", ""));
}

TEST(TextStream, CharacterCutByTheTokenLimitBecomesAReplacement) {
  EXPECT_THAT(Stream({'a', kEuroStart}).parts, ElementsAre("a", "", "\uFFFD"));
}

TEST(TextStream, LoneLeadByteIsReplacedAsSoonAsItIsCertain) {
  EXPECT_THAT(Stream({0xE2, 'a'}).parts, ElementsAre("", "\uFFFDa", ""));
}

TEST(TextStream, NothingOfAStopStringThatStartsAndEndsInsideTokensIsSent) {
  const Streamed streamed = Stream({kAb, 'c', kAba, 'x'}, {.stop = {"bcab"}});
  EXPECT_THAT(streamed.parts, ElementsAre("a", "", "", ""));
  EXPECT_EQ(streamed.stop, "bcab");
}

TEST(TextStream, NearMissAtTheLimitIsFlushed) {
  const Streamed streamed = Stream({kAb, 'c'}, {.stop = {"bcd"}});
  EXPECT_THAT(streamed.parts, ElementsAre("a", "", "bc"));
  EXPECT_EQ(streamed.stop, std::nullopt);
}

TEST(TextStream, NearMissIsReleasedOnceItFails) {
  EXPECT_THAT(Stream({'a', 'a', 'a', 'x'}, {.stop = {"aab"}}).parts,
              ElementsAre("", "", "a", "aax", ""));
}

TEST(TextStream, IncludedStopStringIsNotHeldBackAndEndsTheText) {
  EXPECT_THAT(Stream({'c', kAba}, {.stop = {"cab"}, .include_stop = true}).parts,
              ElementsAre("c", "ab", ""));
}

TEST(TextStream, StopStringWithinMinTokensIsText) {
  EXPECT_THAT(Stream({'x', 'x', 'x'}, {.stop = {"x"}, .min_tokens = 2}).parts,
              ElementsAre("x", "x", "", ""));
}

TEST(TextStream, StopStringsThatAreNotTextNeverMatch) {
  EXPECT_THAT(Stream({kEuroStart, 0xAC}, {.stop = {"", "\x82"}}).parts, ElementsAre("", "€", ""));
}

TEST(TextStream, SkippedTokenCountsForAStopStringThatSpellsIt) {
  const Streamed streamed = Stream({'x', 'a', kEnd, 'b', 'y'}, {.stop = {"a<end>b"}});
  EXPECT_THAT(streamed.parts, ElementsAre("x", "", "", "", ""));
  EXPECT_EQ(streamed.stop, "a<end>b");
  EXPECT_EQ(Stream({'<', 'e', 'n', 'd', '>'}, {.stop = {"<end>"}}).stop, "<end>");
}

TEST(TextStream, NearMissOverASkippedTokenReleasesOnlyItsText) {
  const TextOptions options{.stop = {"a<end>bc"}};
  EXPECT_THAT(Stream({'a', kEnd, 'b', 'x'}, options).parts, ElementsAre("", "", "", "abx", ""));
  EXPECT_THAT(Stream({'a', kEnd, 'b'}, options).parts, ElementsAre("", "", "", "ab"));
}

TEST(TextStream, OtherStopStringsDoNotSeeASkippedToken) {
  const Streamed streamed = Stream({'x', 'a', kEnd, 'b'}, {.stop = {"end", "ab", "<end>c"}});
  EXPECT_THAT(streamed.parts, ElementsAre("x", "", "", "", ""));
  EXPECT_EQ(streamed.stop, "ab");
}

TEST(TextStream, TokensAfterAMatchAreIgnored) {
  const TextRules rules(TestTokenizer(), {.stop = {"a"}});
  TextStream stream(rules);
  std::string text;
  EXPECT_TRUE(stream.Append(kAb, text));
  EXPECT_TRUE(stream.Append('x', text));
  EXPECT_EQ(text, "");
}

TEST(TextStream, StopTokenHasTextOnlyWithIncludeStop) {
  const auto text_of = [](TokenId token, const TextOptions& options) {
    const TextRules rules(TestTokenizer(), options);
    std::string text;
    TextStream(rules).AppendStopToken(token, text);
    return text;
  };
  EXPECT_EQ(text_of('.', {}), "");
  EXPECT_EQ(text_of('.', {.include_stop = true}), ".");
  EXPECT_EQ(text_of(kEnd, {.include_stop = true}), "");
  EXPECT_EQ(text_of(kEnd, {.include_stop = true, .skip_special_tokens = false}), "<end>");
}

// Decodes everything, and tries each stop string at each end. `first_end` is the least that counts.
Streamed CutWholeText(const Tokens& tokens, const TextOptions& options, size_t first_end) {
  const std::string text = TestTokenizer().Decode(tokens, options.skip_special_tokens);
  for (size_t end = first_end; end <= text.size(); ++end) {
    std::string longest;
    for (const std::string& stop : options.stop) {
      if (text.substr(0, end).ends_with(stop) && stop.size() > longest.size()) longest = stop;
    }
    if (longest.empty()) continue;
    return {{text.substr(0, options.include_stop ? end : end - longest.size())}, longest};
  }
  return {{text}, std::nullopt};
}

void CheckAgainstWholeText(const Tokens& tokens, const TextOptions& options, size_t first_end) {
  const Streamed expected = CutWholeText(tokens, options, first_end);
  const Streamed streamed = Stream(tokens, options);
  std::string text;
  for (const std::string& part : streamed.parts) {
    RC_ASSERT(IsValidUtf8(part));
    text += part;
  }
  RC_ASSERT(text == expected.parts[0]);
  RC_ASSERT(streamed.stop.value_or("") == expected.stop.value_or(""));
}

int Below(int bound) { return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(0, bound)); }

Tokens AnyTokens(const Tokens& choices) {
  Tokens tokens(Below(20));
  for (TokenId& token : tokens) token = choices[Below(choices.size())];
  return tokens;
}

TextOptions AnyOptions() {
  const std::vector<std::string> letters = {"a", "b", "a", "b", "a", "b", "€", "\uFFFD", ">"};
  TextOptions options{.include_stop = Below(2) == 0, .skip_special_tokens = Below(2) == 0};
  options.stop.resize(Below(5));
  for (std::string& stop : options.stop) {
    for (int i = Below(5); i >= 0; --i) stop += letters[Below(letters.size())];
  }
  return options;
}

RC_GTEST_PROP(TextStream, EqualsTheWholeTextCutAtTheFirstStopString, ()) {
  const Tokens tokens =
      AnyTokens({'a', 'b', kAb, kAba, kBb, kEuroStart, kEuroEndThenA, 0xAC, 0xF0, kEnd, 9999});
  CheckAgainstWholeText(tokens, AnyOptions(), 0);
}

RC_GTEST_PROP(TextStream, CountsOnlyStopStringsThatEndAfterMinTokens, ()) {
  const Tokens tokens = AnyTokens({'a', 'b', kAb, kAba, kBb, kEnd});
  TextOptions options = AnyOptions();
  options.min_tokens = Below(tokens.size() + 1);
  const std::string early = TestTokenizer().Decode(std::span(tokens).first(options.min_tokens),
                                                   options.skip_special_tokens);
  CheckAgainstWholeText(tokens, options, early.size() + 1);
}

}  // namespace
}  // namespace cistern
