#include "scheduler/text/tokenizer/merges.h"

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

namespace cistern::tokenizer {

absl::StatusOr<Merges> Merges::FromList(const StringList& list, const Vocabulary& vocabulary) {
  const int num_merges = list.size() / 2;
  Merges result;
  result.merges_.reserve(num_merges);
  std::string joined;
  for (int rank = 0; rank < num_merges; ++rank) {
    joined.assign(list[2 * rank]).append(list[2 * rank + 1]);
    const std::optional<TokenId> left = vocabulary.FindSpelling(list[2 * rank]);
    const std::optional<TokenId> right = vocabulary.FindSpelling(list[2 * rank + 1]);
    const std::optional<TokenId> merged = vocabulary.FindSpelling(joined);
    if (!left || !right || !merged) {
      return Invalid("model.merges[{}] needs a token that is not in model.vocab", rank);
    }
    result.Add(*left, *right, {static_cast<uint32_t>(rank), *merged}, vocabulary);
  }
  return result;
}

absl::StatusOr<Merges> Merges::FromScores(std::span<const std::optional<float>> scores,
                                          const Vocabulary& vocabulary) {
  std::vector<std::optional<float>> sorted(scores.begin(), scores.end());
  std::ranges::sort(sorted, std::greater());
  Merges result;
  for (TokenId token = 0; token < vocabulary.size(); ++token) {
    if (!scores[token]) continue;
    const auto rank = static_cast<uint32_t>(
        std::ranges::lower_bound(sorted, scores[token], std::greater()) - sorted.begin());
    const std::string_view text = vocabulary.BytesOf(token);
    for (std::string_view rest = text; !rest.empty();) {
      // SentencePiece would merge a character that has no id. Its trainer never leaves one out.
      if (!vocabulary.FindBytes(PopFirstCharacterBytes(rest))) {
        return Invalid("piece {} has a character that is not a piece, which is not supported",
                       token);
      }
      const auto left = vocabulary.FindBytes(text.substr(0, text.size() - rest.size()));
      const auto right = left && scores[*left] ? vocabulary.FindBytes(rest) : std::nullopt;
      if (left && right && scores[*right]) result.Add(*left, *right, {rank, token}, vocabulary);
    }
  }
  return result;
}

void Merges::Add(TokenId left, TokenId right, Merge merge, const Vocabulary& vocabulary) {
  merges_[{left, right}] = merge;
  std::string_view before = vocabulary.BytesOf(left);
  std::string_view after = vocabulary.BytesOf(right);
  if (vocabulary.alphabet() == Alphabet::kCharacters && !before.empty() && !after.empty()) {
    joined_characters_.emplace(PopLastCharacter(before), PopFirstCharacter(after));
  }
}

int64_t Merges::memory_bytes() const {
  // A hash table has a control byte for each slot.
  return merges_.capacity() * (sizeof(decltype(merges_)::value_type) + 1) +
         joined_characters_.capacity() * (sizeof(decltype(joined_characters_)::value_type) + 1);
}

}  // namespace cistern::tokenizer
