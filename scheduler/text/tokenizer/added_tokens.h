#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>

#include <bitset>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/text/tokenizer/decoder.h"
#include "scheduler/text/tokenizer/normalizer.h"
#include "scheduler/text/tokenizer/setting.h"
#include "scheduler/text/tokenizer/tokenizer.h"
#include "scheduler/text/tokenizer/vocabulary.h"

namespace cistern::tokenizer {

// A token that is matched in a text as a whole, before the text is split into words.
struct AddedToken {
  // Reads only the content and the flags. AddedTokens::Add fills in the rest.
  static absl::StatusOr<AddedToken> Read(const Setting& setting);

  TokenId id = 0;
  std::string content;
  std::string normalized_content;  // Equal to `content` unless `normalized` is set.
  std::string bytes;               // What it decodes to.

  bool special = false;
  bool normalized = false;   // Is matched after normalizing, not before.
  bool single_word = false;  // Does not match next to a word character.
  bool lstrip = false;       // Swallows the white space before it.
  bool rstrip = false;       // Swallows the white space after it.

  // The token matches only with a space, or the start or end of the text, on each side. This is
  // what `single_word` means in transformers' Python tokenizers.
  bool between_spaces = false;
};

// Whether `range` shares a byte with one of `ranges`, which are sorted and disjoint.
bool Overlaps(std::span<const ByteRange> ranges, ByteRange range);

// Searches text for a set of added tokens, which must outlive it. The leftmost match wins, and
// among those the longest.
class TokenFinder {
 public:
  struct Entry {
    std::string_view text;
    const AddedToken* token;
    bool guarded = false;  // Does not match within EncodeOptions::literal.
  };
  struct Match {
    ByteRange range;
    const AddedToken* token;
    bool guarded = false;
  };

  TokenFinder() = default;
  explicit TokenFinder(std::vector<Entry> entries);

  std::optional<Match> Find(std::string_view text, size_t from) const;

  // Visits all of `text` in order, as tokens and the plain text between them, which is never empty.
  // Guarded tokens that overlap `literal` are plain text. Stops at a visitor's first error.
  absl::Status Partition(std::string_view text, std::span<const ByteRange> literal,
                         absl::FunctionRef<absl::Status(std::string_view)> visit_text,
                         absl::FunctionRef<absl::Status(TokenId)> visit_token) const;

  bool empty() const { return entries_.empty(); }

 private:
  const Entry* LongestPrefixOf(std::string_view text) const;

  std::vector<Entry> entries_;  // Sorted by text.
  std::bitset<256> first_bytes_;
};

// A tokenizer's added tokens. Thread-safe once the last has been added.
class AddedTokens {
 public:
  static absl::StatusOr<AddedTokens> Read(const Setting& list, const Vocabulary& vocabulary,
                                          const Normalizer& normalizer, const Decoder& decoder);

  AddedTokens() = default;
  explicit AddedTokens(std::vector<AddedToken> tokens);

  // As in the `tokenizers` library, the id that a file states for a token is ignored. A token that
  // is in neither this list nor the vocabulary gets the next unused id. Adding a token a second
  // time replaces its flags.
  TokenId IdFor(const std::string& content, const Vocabulary& vocabulary) const;
  absl::Status Add(AddedToken token, const Vocabulary& vocabulary, const Normalizer& normalizer,
                   const Decoder& decoder);

  const AddedToken* FindId(TokenId id) const;
  const AddedToken* FindContent(std::string_view content) const;

  // Makes a finder for the tokens that pass `test`. `form` is the text to search for: `content` or
  // `normalized_content`. The special tokens are guarded, and so are those in `also_guarded`.
  TokenFinder FinderFor(std::string AddedToken::* form,
                        absl::FunctionRef<bool(const AddedToken&)> test,
                        const std::set<TokenId>& also_guarded = {}) const;

  std::span<const AddedToken> all() const { return tokens_; }
  int64_t memory_bytes() const;

 private:
  std::vector<AddedToken> tokens_;
  absl::flat_hash_map<TokenId, int> index_of_id_;
  absl::flat_hash_map<std::string, int> index_of_content_;
  int num_new_ids_ = 0;  // How many ids Add has assigned beyond the vocabulary's.
};

}  // namespace cistern::tokenizer
