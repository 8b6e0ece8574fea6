// Text survives encoding and decoding, literal markers stay text, and a stream equals the whole.
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/check.h"
#include "common/utf8.h"
#include "scheduler/text/text_stream.h"
#include "scheduler/text/tokenizer/tokenizer.h"
#include "tests/scheduler/text/tokenizer/sentencepiece_recipe.h"
#include "tests/scheduler/text/tokenizer/tokenizer_recipe.h"

namespace cistern {
namespace {

const Tokenizer& Lossless() {
  static const auto tokenizer =
      TokenizerRecipe{
          .merges =
              {{"a", "a"}, {"a", "b"}, {"aa", "ab"}, {" ", " "}, {"  ", " "}, {"\xC3", "\xA9"}},
          .added_tokens = R"([{"content": "<s>", "special": true}, {"content": "<s><"}])",
          .pre_tokenizer = SplitThenBytes(kLlama3Regex)}
          .Build();
  return *tokenizer;
}

const Tokenizer& WithEveryStep() {
  static const auto tokenizer =
      TokenizerRecipe{
          .merges = {{"a", "a"}, {" ", "aa"}},
          .added_tokens =
              R"([{"content": "<s>", "special": true, "normalized": true, "lstrip": true},
          {"content": " ", "rstrip": true, "normalized": false}, {"content": "ab", "single_word": true}])",
          .normalizer =
              R"({"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"},
          {"type": "NFD"}, {"type": "StripAccents"}, {"type": "Strip"},
          {"type": "Replace", "pattern": {"Regex": "x+"}, "content": "é"}]})",
          .pre_tokenizer = R"({"type": "Sequence", "pretokenizers": [{"type": "Whitespace"},
          {"type": "Punctuation", "behavior": "MergedWithNext"}, {"type": "ByteLevel"},
          {"type": "Digits"}]})"}
          .Build();
  return *tokenizer;
}

const Tokenizer& SentencePiece() {
  static const auto tokenizer =
      SentencePieceRecipe{.pieces = {"aa", "▁a", "▁▁", "ab", "b▁", "aab", "▁", "a", "b", "é"},
                          .user_defined = {"..", "▁-"},
                          .settings = R"({"tokenizer_config": {"add_bos_token": false,
              "eos_token": {"content": "</s>", "single_word": true}}})"}
          .Build();
  return *tokenizer;
}

const Tokenizer& Metaspace() {
  static const auto tokenizer = MetaspaceRecipe().Build();
  return *tokenizer;
}

// With its markers taken literally, a text loses only the difference between a space and its mark.
void CheckSpacesSurvive(std::string text) {
  const std::vector<ByteRange> markers = SentencePiece().FindSpecialTokens(text);
  const auto tokens = SentencePiece().Encode(text, {.literal = markers});
  absl::StrReplaceAll({{"▁", " "}}, &text);
  CISTERN_CHECK(tokens.ok() &&
                SentencePiece().Decode(*tokens, /*skip_special_tokens=*/true) == text);
}

void CheckLiteralMarkers(const Tokenizer& tokenizer, std::string_view text) {
  const std::vector<ByteRange> markers = tokenizer.FindSpecialTokens(text);
  const auto tokens = tokenizer.Encode(text, {.literal = markers});
  if (absl::IsOutOfRange(tokens.status())) return;
  CISTERN_CHECK(tokens.ok());
  CISTERN_CHECK(std::ranges::none_of(*tokens, [&](TokenId id) { return tokenizer.IsSpecial(id); }));
}

// The first line is the stop string, and each byte after it is a token.
void CheckStream(std::string_view bytes) {
  const std::string_view line = bytes.substr(0, bytes.find('\n'));
  bytes.remove_prefix(line.size());
  const std::string stop = ToValidUtf8(line);
  const TextRules rules(Lossless(), {.stop = {stop}});
  TextStream stream(rules);
  std::string streamed;
  for (const uint8_t byte : bytes) stream.Append(byte, streamed);
  stream.Flush(streamed);
  const std::string whole = ToValidUtf8(bytes);
  CISTERN_CHECK(streamed == (stop.empty() ? whole : whole.substr(0, whole.find(stop))));
}

// As above, but byte 0xFF is a special token, which is skipped unless the stop string spells it.
// Whatever is withheld on the way, the stream is the start of the whole text.
void CheckStreamWithSpecialTokens(std::string_view bytes) {
  const std::string_view line = bytes.substr(0, bytes.find('\n'));
  bytes.remove_prefix(line.size());
  const TextRules rules(Lossless(), {.stop = {ToValidUtf8(line), "a<s>a<s>b"}});
  TextStream stream(rules);
  std::vector<TokenId> tokens;
  for (const uint8_t byte : bytes) {
    tokens.push_back(byte == 0xFF ? *Lossless().FindToken("<s>") : byte);
  }
  std::string streamed;
  for (const TokenId token : tokens) stream.Append(token, streamed);
  stream.Flush(streamed);
  const std::string whole = Lossless().Decode(tokens, /*skip_special_tokens=*/true);
  CISTERN_CHECK(stream.stop_string() ? whole.starts_with(streamed) : whole == streamed);
}

void Fuzz(std::string_view bytes) {
  const std::string text = ToValidUtf8(bytes);
  CISTERN_CHECK(Lossless().Encode(bytes).ok() == (text == bytes));
  const auto tokens = Lossless().Encode(text);
  CISTERN_CHECK(tokens.ok() && Lossless().Decode(*tokens, /*skip_special_tokens=*/false) == text);
  CheckLiteralMarkers(Lossless(), text);
  CheckLiteralMarkers(WithEveryStep(), text);
  CheckLiteralMarkers(Metaspace(), text);
  CheckSpacesSurvive(text);
  CISTERN_CHECK(SentencePiece().Encode(text).ok());
  CheckStream(bytes);
  CheckStreamWithSpecialTokens(bytes);
}

}  // namespace
}  // namespace cistern

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  cistern::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
