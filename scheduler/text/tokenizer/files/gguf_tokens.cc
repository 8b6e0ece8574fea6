#include "scheduler/text/tokenizer/files/gguf_tokens.h"

#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <utility>

#include "common/utf8.h"
#include "scheduler/text/tokenizer/files/sentencepiece_file.h"
#include "scheduler/text/tokenizer/setting.h"

namespace cistern::tokenizer {
namespace {

using TokenKind = GgufTokens::Kind;

constexpr std::string_view kTokensKey = "tokenizer.ggml.tokens";
constexpr std::string_view kTypesKey = "tokenizer.ggml.token_type";

// The numbers of the types of token, which are SentencePiece's.
namespace token_type {
constexpr int64_t kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4, kUnused = 5, kLast = 6;
}

struct TokenName {
  std::string_view name;
  std::string_view key;
  TokenId in_sentencepiece = -1;  // Its id in a SentencePiece vocabulary that lacks the key.
};

constexpr TokenName kTokenNames[] = {
    {"unk_token", "tokenizer.ggml.unknown_token_id", 0},
    {"bos_token", "tokenizer.ggml.bos_token_id", 1},
    {"eos_token", "tokenizer.ggml.eos_token_id", 2},
    {"eot_token", "tokenizer.ggml.eot_token_id"},
    {"eom_token", "tokenizer.ggml.eom_token_id"},
    {"pad_token", "tokenizer.ggml.padding_token_id"},
    {"sep_token", "tokenizer.ggml.seperator_token_id"},  // The format spells it so.
    {"mask_token", "tokenizer.ggml.mask_token_id"},
};

// Each of these is special, whatever type a converter gave it.
constexpr auto kEndOfTurnTexts = std::to_array<std::string_view>(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
     "<|EOT|>", "<EOT>", "<end_of_turn>", "<｜end▁of▁sentence｜>"});

// These end a reply only if they are special. In Qwen's vocabulary "</s>" is an HTML tag.
constexpr auto kEndOfTextTexts = std::to_array<std::string_view>({"</s>", "<eos>"});

absl::Status ReadTokenTexts(const GgufFile& file, StringList& texts) {
  return file.ForEachText(kTokensKey, [&](std::string_view text) {
    if (texts.size() == kMaxVocabSize) {
      return Invalid("{}: {} has more than {} tokens", file.path().string(), kTokensKey,
                     kMaxVocabSize);
    }
    if (text.size() > SentencePieceFile::kMaxPieceBytes || !IsValidUtf8(text)) {
      return Invalid("{}: {}[{}] must be up to {} bytes of UTF-8", file.path().string(), kTokensKey,
                     texts.size(), SentencePieceFile::kMaxPieceBytes);
    }
    texts.Append(text);
    return absl::OkStatus();
  });
}

TokenKind KindOfToken(TokenId id, std::string_view text, int64_t type) {
  // Older converters gave their padding other types.
  const bool is_padding = text.starts_with("[PAD") && text == fmt::format("[PAD{}]", id);
  if (type == token_type::kUnused || text.empty() || is_padding) return TokenKind::kUnused;
  if (type == token_type::kUnknown || type == token_type::kControl ||
      std::ranges::count(kEndOfTurnTexts, text) > 0) {
    return TokenKind::kSpecial;
  }
  return type == token_type::kUserDefined ? TokenKind::kAdded : TokenKind::kOrdinary;
}

absl::Status ReadTokenKinds(const GgufFile& file, GgufTokens& tokens) {
  std::vector<int64_t> types;
  if (file.Has(kTypesKey)) {
    ASSIGN_OR_RETURN(types, file.Integers(kTypesKey));
  } else {
    types.assign(tokens.size(), token_type::kNormal);
  }
  if (std::ssize(types) != tokens.size()) {
    return Invalid("{}: {} has {} entries for {} tokens", file.path().string(), kTypesKey,
                   types.size(), tokens.size());
  }
  tokens.kinds.reserve(types.size());
  for (TokenId id = 0; id < tokens.size(); ++id) {
    if (types[id] < 0 || types[id] > token_type::kLast) {
      return Invalid("{}: {}[{}] is {}, which is not a type of token", file.path().string(),
                     kTypesKey, id, types[id]);
    }
    tokens.kinds.push_back(KindOfToken(id, tokens.texts[id], types[id]));
  }
  return absl::OkStatus();
}

absl::Status ReadTokenNames(const GgufFile& file, GgufTokens& tokens) {
  ASSIGN_OR_RETURN(const std::string model, file.Text("tokenizer.ggml.model"));
  for (const auto& [name, key, in_sentencepiece] : kTokenNames) {
    ASSIGN_OR_RETURN(const int64_t id, file.Integer(key, model == "llama" ? in_sentencepiece : -1));
    // Converters have written -1, signed or not, for a token that a model lacks.
    if (id < 0 || id >= tokens.size() || tokens.kinds[id] == TokenKind::kUnused) continue;
    tokens.named.emplace(name, static_cast<TokenId>(id));
    // As in transformers, a name makes a token special. But a file may name a letter as padding.
    const std::string_view text = tokens.texts[static_cast<TokenId>(id)];
    const bool is_bracketed = text.size() > 2 && (text[0] == '<' || text[0] == '[');
    if (is_bracketed && !text.starts_with("<0x")) tokens.kinds[id] = TokenKind::kSpecial;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<GgufTokens> GgufTokens::Read(const GgufFile& file) {
  GgufTokens tokens;
  RETURN_IF_ERROR(ReadTokenTexts(file, tokens.texts));
  RETURN_IF_ERROR(ReadTokenKinds(file, tokens));
  RETURN_IF_ERROR(ReadTokenNames(file, tokens));
  return tokens;
}

std::vector<TokenId> GgufTokens::EndTokens() const {
  std::set<TokenId> ends;
  for (const char* name : {"eos_token", "eot_token", "eom_token"}) {
    if (named.contains(name)) ends.insert(named.at(name));
  }
  for (TokenId id = 0; id < size(); ++id) {
    if (kinds[id] != Kind::kSpecial) continue;
    if (std::ranges::count(kEndOfTurnTexts, texts[id]) > 0 ||
        std::ranges::count(kEndOfTextTexts, texts[id]) > 0) {
      ends.insert(id);
    }
  }
  return {ends.begin(), ends.end()};
}

}  // namespace cistern::tokenizer
