#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "common/ids.h"
#include "common/status.h"
#include "common/utf8.h"
#include "scheduler/text/tokenizer/string_list.h"
#include "scheduler/text/tokenizer/vocabulary.h"

namespace cistern::tokenizer {

// Which pairs of tokens BPE merges, and in what order. Immutable and thread-safe.
class Merges {
 public:
  struct Merge {
    uint32_t rank = 0;  // The lowest goes first. Several merges may have the same.
    TokenId token = 0;
  };

  // Takes the merges of a tokenizer.json: two spellings for each, in order of rank.
  static absl::StatusOr<Merges> FromList(const StringList& list, const Vocabulary& vocabulary);

  // Derives the merges as SentencePiece does: any two tokens whose text together is a third token
  // merge into it, and merges are ranked by the third token's score, highest first. `scores` is
  // indexed by id. A token with no score is never merged.
  static absl::StatusOr<Merges> FromScores(std::span<const std::optional<float>> scores,
                                           const Vocabulary& vocabulary);

  // Null if the two do not merge.
  const Merge* Find(TokenId left, TokenId right) const {
    const auto found = merges_.find({left, right});
    return found == merges_.end() ? nullptr : &found->second;
  }

  // Whether any merge joins a token that ends as `left` does to one that starts as `right` does.
  // Only for an alphabet of characters.
  bool MayJoin(std::string_view left, std::string_view right) const {
    return joined_characters_.contains({PopLastCharacter(left), PopFirstCharacter(right)});
  }

  int64_t memory_bytes() const;

 private:
  void Add(TokenId left, TokenId right, Merge merge, const Vocabulary& vocabulary);

  absl::flat_hash_map<std::pair<TokenId, TokenId>, Merge> merges_;

  // For each merge, the last character of its left token and the first of its right one.
  absl::flat_hash_set<std::pair<char32_t, char32_t>> joined_characters_;
};

}  // namespace cistern::tokenizer
