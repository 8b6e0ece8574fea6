#pragma once

#include <fmt/core.h>

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/check.h"
#include "scheduler/text/tokenizer/byte_alphabet.h"
#include "scheduler/text/tokenizer/tokenizer.h"

namespace cistern {

// A small tokenizer.json. Ids 0 to 255 are the bytes, then come the merges' results in order, then
// the added tokens. All members but `merges` are JSON.
struct TokenizerRecipe {
  std::vector<std::pair<std::string, std::string>> merges;  // Of bytes.
  std::string added_tokens = "[]";
  std::string normalizer = "null";
  std::string pre_tokenizer = R"({"type": "ByteLevel", "add_prefix_space": false})";
  std::string post_processor = "null";
  std::string decoder = R"({"type": "ByteLevel"})";
  std::string model_settings = R"("type": "BPE")";

  std::string ToJson() const {
    std::string vocab;
    std::string pairs;
    int id = 0;
    for (; id < 256; ++id) {
      vocab += fmt::format("{}{}: {}", id == 0 ? "" : ", ", Quote(std::string(1, id)), id);
    }
    for (const auto& [left, right] : merges) {
      vocab += fmt::format(", {}: {}", Quote(left + right), id++);
      pairs += fmt::format("{}[{}, {}]", pairs.empty() ? "" : ", ", Quote(left), Quote(right));
    }
    return fmt::format(
        R"({{"added_tokens": {}, "normalizer": {}, "pre_tokenizer": {}, "post_processor": {},
             "decoder": {}, "model": {{"merges": [{}], "vocab": {{{}}}, {}}}}})",
        added_tokens, normalizer, pre_tokenizer, post_processor, decoder, pairs, vocab,
        model_settings);
  }

  std::unique_ptr<Tokenizer> Build() const {
    absl::StatusOr<std::unique_ptr<Tokenizer>> tokenizer = Tokenizer::FromJson(ToJson());
    CISTERN_CHECK(tokenizer.ok());
    return *std::move(tokenizer);
  }

  static std::string Quote(std::string_view bytes) {
    std::string quoted = "\"";
    for (const char letter : tokenizer::SpellBytes(bytes)) {
      if (letter == '"' || letter == '\\') quoted += '\\';
      quoted += letter;
    }
    return quoted + '"';
  }
};

// A pre-tokenizer that cuts at a pattern, given as the inside of a JSON string.
inline std::string SplitThenBytes(std::string_view regex) {
  return fmt::format(R"({{"type": "Sequence", "pretokenizers": [
      {{"type": "Split", "pattern": {{"Regex": "{}"}}, "behavior": "Isolated"}},
      {{"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}}]}})",
                     regex);
}

inline constexpr std::string_view kLlama3Regex =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1,3})"
    R"(| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+)";

}  // namespace cistern
