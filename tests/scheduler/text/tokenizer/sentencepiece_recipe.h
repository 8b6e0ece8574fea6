#pragma once

#include <fmt/core.h>

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/check.h"
#include "scheduler/text/tokenizer/tokenizer.h"

namespace cistern {

// A small tokenizer.model. Ids 0 to 255 are the bytes, then come <unk>, <s> and </s>, the pieces,
// best first, and the user-defined pieces. Each piece has under 100 bytes.
struct SentencePieceRecipe {
  static constexpr TokenId kBos = 257;
  static constexpr TokenId kFirstPiece = 259;

  std::vector<std::string> pieces;
  std::vector<std::string> user_defined;
  bool add_dummy_prefix = true;
  std::string settings = "{}";

  std::unique_ptr<Tokenizer> Build() const {
    std::string model;
    float score = 0;
    const auto add = [&](std::string_view text, char type) {
      const std::string_view score_bytes(reinterpret_cast<const char*>(&--score), sizeof(score));
      model += Message(1, fmt::format("{}\x15{}\x18{}", Message(1, text), score_bytes, type));
    };
    for (int byte = 0; byte < 256; ++byte) add(fmt::format("<0x{:02X}>", byte), 6);
    add("<unk>", 2);
    add("<s>", 3);
    add("</s>", 3);
    for (const std::string& piece : pieces) add(piece, 1);
    for (const std::string& piece : user_defined) add(piece, 4);
    model += Message(2, "\x18\x02\x98\x02\x01");  // BPE, with byte fallback.
    model += Message(3, std::string{'\x18', static_cast<char>(add_dummy_prefix), '\x20', '\0'});

    auto tokenizer = Tokenizer::FromSentencePiece(model, settings);
    CISTERN_CHECK(tokenizer.ok());
    return *std::move(tokenizer);
  }

  // A protobuf field of under 128 bytes.
  static std::string Message(int number, std::string_view bytes) {
    return fmt::format("{:c}{:c}{}", number << 3 | 2, bytes.size(), bytes);
  }
};

// A small tokenizer.json in Mistral's style. Its members are JSON.
struct MetaspaceRecipe {
  std::string normalizer = "null";
  std::string pre_tokenizer =
      R"({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false})";
  std::string decoder = R"({"type": "Metaspace", "replacement": "▁"})";

  std::string ToJson() const {
    return fmt::format(R"({{"normalizer": {}, "pre_tokenizer": {}, "decoder": {},
        "added_tokens": [{{"content": "<s>", "special": true}}],
        "model": {{"vocab": {{"?": 0, "▁": 1, "a": 2, "▁a": 3, "▁▁": 4, "<0x0A>": 5}},
                   "merges": ["▁ a", "▁ ▁"],
                   "unk_token": "?", "fuse_unk": true, "byte_fallback": true}}}})",
                       normalizer, pre_tokenizer, decoder);
  }

  std::unique_ptr<Tokenizer> Build() const {
    auto tokenizer = Tokenizer::FromJson(ToJson());
    CISTERN_CHECK(tokenizer.ok());
    return *std::move(tokenizer);
  }
};

}  // namespace cistern
