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

// Which pairs of tokens BPE joins, and how eagerly. Immutable and thread-safe.
class Merges {
 public:
  struct Merge {
    uint32_t rank = 0;  // The lowest goes first. Several merges may have the same.
    TokenId token = 0;
  };

  // From a tokenizer.json, which lists them: two spellings for each, best first.
  static absl::StatusOr<Merges> FromList(const StringList& list, const Vocabulary& vocabulary);

  // As in SentencePiece: any two tokens that spell a third merge, and the highest score of the
  // third goes first. `scores` is by id, and a token that has none takes no part.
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
    return seams_.contains({PopLastCharacter(left), PopFirstCharacter(right)});
  }

  int64_t memory_bytes() const;

 private:
  void Add(TokenId left, TokenId right, Merge merge, const Vocabulary& vocabulary);

  absl::flat_hash_map<std::pair<TokenId, TokenId>, Merge> merges_;
  absl::flat_hash_set<std::pair<char32_t, char32_t>> seams_;
};

}  // namespace cistern::tokenizer
