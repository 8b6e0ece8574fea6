// The entry point of this folder. Encoding runs a text through the stages of the `tokenizers`
// library, each of which has a file here: added_tokens, normalizer, pre_tokenizer, bpe and
// post_processor. files/ builds those stages from a model's files.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "common/units.h"

namespace cistern {

namespace tokenizer {
class AddedTokens;
class MarkerSet;
class TokenFinder;
}  // namespace tokenizer

// Bytes [begin, end) of a text.
struct ByteRange {
  size_t begin = 0;
  size_t end = 0;

  friend bool operator==(const ByteRange&, const ByteRange&) = default;
};

struct EncodeOptions {
  // Whether to add the tokens that the file's post-processor puts around a text, such as BOS.
  bool add_special_tokens = true;

  // The "literal ranges": parts of the text, such as a user's message, that must not produce
  // special tokens. A special token that overlaps one is encoded as plain text. Sorted and
  // disjoint.
  std::span<const ByteRange> literal;

  // Encoding gives up, with OUT_OF_RANGE, as soon as there are more tokens than this.
  int64_t max_tokens = std::numeric_limits<int64_t>::max();

  // Other added tokens to treat like the special ones within `literal`. May be null.
  const tokenizer::MarkerSet* markers = nullptr;
};

// The longest word that can be encoded. A word is one piece of the pre-tokenizer's output.
inline constexpr int64_t kMaxWordBytes = kMiB;

// The largest size that a text may have after normalizing. Unicode composition can triple a
// character's bytes, and so does replacing a space by "▁".
constexpr int64_t MaxNormalizedBytes(int64_t text_bytes) {
  return text_bytes + std::min(2 * text_bytes, kMiB) + kKiB;
}

// The peak memory of one call to Encode: two copies of the text, and the state for merging its
// longest word. This leaves out the argument, and the result, a vector that doubles as it grows.
constexpr int64_t EncodeWorkingBytes(int64_t text_bytes) {
  const int64_t normalized_bytes = MaxNormalizedBytes(text_bytes);
  return 2 * normalized_bytes + 16 * std::min(normalized_bytes, kMaxWordBytes);
}

// A BPE tokenizer, of bytes as in GPT-2 or of characters as in SentencePiece. Immutable and
// thread-safe.
class Tokenizer {
 public:
  // Reads the first of these that the folder has: tokenizer.json, tokenizer.model, or vocab.json
  // with merges.txt. NOT_FOUND if it has none. Also applies the settings files, such as
  // tokenizer_config.json, but leaves out tokens that they add with ids of `model_vocab_size` or
  // more. If a step or setting is not supported, the error names it.
  //
  // `dir` may also be a GGUF model, as FindGguf decides, of which only the header is read.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> LoadFolder(
      const std::filesystem::path& dir, int model_vocab_size = std::numeric_limits<int>::max());

  static absl::StatusOr<std::unique_ptr<Tokenizer>> Load(
      const std::filesystem::path& tokenizer_json);
  static absl::StatusOr<std::unique_ptr<Tokenizer>> FromJson(std::string_view json);

  // `model` is the bytes of a tokenizer.model. `settings` is a JSON object with the contents of the
  // settings files, under the keys "tokenizer_config", "special_tokens_map", "added_tokens" and
  // "generation_config".
  static absl::StatusOr<std::unique_ptr<Tokenizer>> FromSentencePiece(std::string_view model,
                                                                      std::string_view settings);

  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  ~Tokenizer();

  // Gives the ids that `tokenizers` or SentencePiece does, with truncation and padding off.
  // Invalid UTF-8 is INVALID_ARGUMENT. Passing `max_tokens` or a limit above is OUT_OF_RANGE.
  absl::StatusOr<std::vector<TokenId>> Encode(std::string_view text,
                                              const EncodeOptions& options = {}) const;

  // Decodes the tokens of a whole text. The result is always valid UTF-8: bytes that form no
  // character become U+FFFD. Unknown ids have no text.
  std::string Decode(std::span<const TokenId> tokens, bool skip_special_tokens) const;

  // The bytes that a token decodes to, which need not be whole characters. Empty for an unknown id,
  // since models pad their vocabulary.
  std::string_view TokenBytes(TokenId token) const;

  // Whether encoding puts a space before a text, which Decode takes off again. Tokens that continue
  // a text keep theirs.
  bool strips_leading_space() const;

  // Whether the token is a byte fallback, such as "<0x41>", for a byte that also has an ordinary
  // token. Two tokens then have the same text.
  bool IsRedundantByteToken(TokenId token) const;

  bool IsSpecial(TokenId token) const;

  // Looks a token up as the file spells it: "<|im_end|>", or "Ġthe" for " the".
  std::optional<TokenId> FindToken(std::string_view content) const;

  // Every range of the text where a special token could match, sorted, with overlapping ranges
  // joined. If a special token appears only after normalizing, the result is the whole text.
  std::vector<ByteRange> FindSpecialTokens(std::string_view text) const;

  const tokenizer::AddedTokens& added_tokens() const;

  // Finds special tokens in text that has not been normalized.
  const tokenizer::TokenFinder& special_token_finder() const;

  // Warnings for start-up. Each says where the tokenizer's files disagree, and which one is used.
  const std::vector<std::string>& notices() const;

  int vocab_size() const;  // One more than the highest id.
  int max_token_bytes() const;
  int64_t memory_bytes() const;

 private:
  struct Parts;
  explicit Tokenizer(std::unique_ptr<const Parts> parts);

  std::unique_ptr<const Parts> parts_;
};

}  // namespace cistern
