#include "scheduler/text/tokenizer/marker_set.h"

#include <algorithm>
#include <string>

#include "common/utf8.h"

namespace cistern::tokenizer {

MarkerSet::MarkerSet(const AddedTokens& added, const std::set<TokenId>& markers) {
  if (markers.empty()) return;
  constexpr auto kWritten = &AddedToken::content;
  constexpr auto kNormalized = &AddedToken::normalized_content;
  const auto is_marker = [&](const AddedToken& token) { return markers.contains(token.id); };
  as_written_ = added.FinderFor(kWritten, is_marker);
  as_normalized_ = added.FinderFor(
      kNormalized, [&](auto& token) { return token.normalized && is_marker(token); });
  before_normalizing_ = added.FinderFor(
      kWritten, [&](auto& token) { return !token.normalized || token.special || is_marker(token); },
      markers);
  after_normalizing_ =
      added.FinderFor(kNormalized, [](auto& token) { return token.normalized; }, markers);
}

bool MarkerSet::IsQuotedIn(std::string_view text, std::span<const ByteRange> literal,
                           const Normalizer& normalizer) const {
  for (auto match = as_written_.Find(text, 0); match;
       match = as_written_.Find(text, match->range.begin + 1)) {
    if (Overlaps(literal, match->range)) return true;
  }
  if (as_normalized_.empty()) return false;
  return std::ranges::any_of(literal, [&](ByteRange range) {
    const std::string_view part = text.substr(range.begin, range.end - range.begin);
    if (!IsValidUtf8(part)) return true;
    std::string storage;
    const absl::StatusOr<std::string_view> normalized = normalizer.Apply(part, storage);
    return !normalized.ok() || as_normalized_.Find(*normalized, 0).has_value();
  });
}

}  // namespace cistern::tokenizer
