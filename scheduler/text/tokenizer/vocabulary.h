#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/ids.h"
#include "common/status.h"
#include "scheduler/text/tokenizer/string_list.h"

namespace cistern::tokenizer {

// What a model's tokens are made of.
enum class Alphabet : uint8_t {
  kBytes,       // As in GPT-2. A file spells them as byte_alphabet.h says.
  kCharacters,  // As in SentencePiece. A token's bytes are its spelling, with "▁" for a space.
};

// A model's tokens, by id and by their bytes. A token's "spelling" is how the tokenizer's file
// writes it, such as "Ġthe" for the bytes " the". Immutable and thread-safe.
class Vocabulary {
 public:
  // The ids may have gaps. A token or an id that comes twice is refused.
  static absl::StatusOr<Vocabulary> Create(const StringList& spellings,
                                           std::span<const TokenId> ids, Alphabet alphabet);

  // Empty for an unknown id.
  std::string_view BytesOf(TokenId token) const {
    return token >= 0 && token < size() ? bytes_[token] : std::string_view();
  }

  std::optional<TokenId> FindBytes(std::string_view bytes) const;
  std::optional<TokenId> FindSpelling(std::string_view spelling) const;

  Alphabet alphabet() const { return alphabet_; }
  int size() const { return bytes_.size(); }  // One more than the highest id.
  int num_tokens() const { return num_tokens_; }
  int64_t memory_bytes() const;

 private:
  static constexpr TokenId kEmptySlot = -1;

  // The slot that holds the token with these bytes, or the empty one where it belongs.
  size_t SlotOf(std::string_view bytes) const;

  // Gives the token the next id. Returns false if it has one already.
  bool Append(std::string_view spelling);

  Alphabet alphabet_ = Alphabet::kBytes;
  StringList bytes_;

  // A hash table with linear probing, at most half full. Its slots hold only ids, with the keys in
  // `bytes_`, which takes far less memory than a map from strings.
  std::vector<TokenId> slots_;

  // Tokens that are not spelled in the byte alphabet. They stand for their own text, and no merge
  // leads to them.
  absl::flat_hash_map<std::string, TokenId> outside_alphabet_;
  int num_tokens_ = 0;
};

}  // namespace cistern::tokenizer
