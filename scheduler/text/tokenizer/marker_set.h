#pragma once

#include <set>
#include <span>
#include <string_view>

#include "common/ids.h"
#include "scheduler/text/tokenizer/added_tokens.h"
#include "scheduler/text/tokenizer/normalizer.h"

namespace cistern::tokenizer {

// A chat template's markers: added tokens that are not flagged as special, but that must stay plain
// text within EncodeOptions::literal as the special ones do. Immutable and thread-safe. The tokens
// must outlive it.
class MarkerSet {
 public:
  MarkerSet(const AddedTokens& added, const std::set<TokenId>& markers);

  // Whether a marker overlaps a literal range, or appears in one once that is normalized.
  bool IsQuotedIn(std::string_view text, std::span<const ByteRange> literal,
                  const Normalizer& normalizer) const;

  // Finds only the markers, in text that has not been normalized.
  const TokenFinder& as_written() const { return as_written_; }

  // The finders for encoding a text of which IsQuotedIn is true. Literal ranges do not apply to a
  // normalized text, so the first finder matches all markers and special tokens before normalizing.
  const TokenFinder& before_normalizing() const { return before_normalizing_; }
  const TokenFinder& after_normalizing() const { return after_normalizing_; }

 private:
  TokenFinder as_written_;
  TokenFinder as_normalized_;
  TokenFinder before_normalizing_;
  TokenFinder after_normalizing_;
};

}  // namespace cistern::tokenizer
