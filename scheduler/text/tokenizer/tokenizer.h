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

  // Sorted and disjoint. A special token that overlaps one of these is encoded as plain text.
  std::span<const ByteRange> literal;

  // Encoding gives up, with OUT_OF_RANGE, as soon as there are more tokens than this.
  int64_t max_tokens = std::numeric_limits<int64_t>::max();

  // More tokens that are plain text where they overlap `literal`. May be null.
  const tokenizer::MarkerSet* markers = nullptr;
};

// The longest word, as the tokenizer cuts them, that can be encoded.
inline constexpr int64_t kMaxWordBytes = kMiB;

// The most that normalizing may make of a text. Composing can triple a character, and so does
// marking a space.
constexpr int64_t MaxNormalizedBytes(int64_t text_bytes) {
  return text_bytes + std::min(2 * text_bytes, kMiB) + kKiB;
}

// The most that Encode holds at once: two copies of the text and the merging of its longest word.
// Not counted are its argument and its result, a vector that doubles as it grows.
constexpr int64_t EncodeWorkingBytes(int64_t text_bytes) {
  const int64_t normalized_bytes = MaxNormalizedBytes(text_bytes);
  return 2 * normalized_bytes + 16 * std::min(normalized_bytes, kMaxWordBytes);
}

// A BPE tokenizer, of bytes as in GPT-2 or of characters as in SentencePiece. Immutable and
// thread-safe.
class Tokenizer {
 public:
  // From the first that a model has of tokenizer.json, tokenizer.model, and vocab.json with
  // merges.txt, and from the settings beside it. NOT_FOUND if it has none. A step or setting that
  // is not supported is refused by name. The settings add no id that the model lacks.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> LoadFolder(
      const std::filesystem::path& dir, int model_vocab_size = std::numeric_limits<int>::max());

  static absl::StatusOr<std::unique_ptr<Tokenizer>> Load(
      const std::filesystem::path& tokenizer_json);
  static absl::StatusOr<std::unique_ptr<Tokenizer>> FromJson(std::string_view json);

  // `settings` is a JSON object with the contents of those other files, each under its name:
  // "tokenizer_config", "special_tokens_map", "added_tokens" and "generation_config".
  static absl::StatusOr<std::unique_ptr<Tokenizer>> FromSentencePiece(std::string_view model,
                                                                      std::string_view settings);

  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  ~Tokenizer();

  // Gives the ids that `tokenizers` or SentencePiece does, with truncation and padding off.
  // Invalid UTF-8 is INVALID_ARGUMENT. Passing `max_tokens` or a limit above is OUT_OF_RANGE.
  absl::StatusOr<std::vector<TokenId>> Encode(std::string_view text,
                                              const EncodeOptions& options = {}) const;

  // For a whole text. Always valid UTF-8: bytes that form no character become U+FFFD. Unknown ids
  // have no text.
  std::string Decode(std::span<const TokenId> tokens, bool skip_special_tokens) const;

  // Need not be whole characters. Empty for an unknown id: models pad their vocabulary.
  std::string_view TokenBytes(TokenId token) const;

  // Whether encoding puts a space before a text, which Decode takes off again. Tokens that continue
  // a text keep theirs.
  bool strips_leading_space() const;

  // Whether it is a fallback, such as "<0x41>", for a byte that also has an ordinary token.
  bool IsSpareByte(TokenId token) const;

  bool IsSpecial(TokenId token) const;

  // Looks a token up as the file spells it: "<|im_end|>", or "Ġthe" for " the".
  std::optional<TokenId> FindToken(std::string_view content) const;

  // Every place where a special token could match, sorted; places that overlap are joined.
  // One that appears only once the text is normalized makes the whole text such a place.
  std::vector<ByteRange> FindSpecialTokens(std::string_view text) const;

  const tokenizer::AddedTokens& added_tokens() const;
  const tokenizer::TokenFinder& special_token_finder() const;  // Takes them as they are written.

  // Where its files disagree, and which of them counts.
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
