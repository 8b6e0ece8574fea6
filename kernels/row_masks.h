// Token masks, as a back end gets them.
#pragma once

#include <absl/functional/function_ref.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include "common/step_rows.h"
#include "common/token_mask.h"

namespace cistern {

// The masks of a step, which may arrive while its forward pass runs.
struct RowMasks {
  // Whether any of these sample requests is masked.
  bool AnyOf(int first, int count = 1) const {
    const auto found = std::ranges::lower_bound(requests, first);
    return found != requests.end() && *found < first + count;
  }

  // Empty if the request may draw any token. Once `await` has returned, any thread may call this.
  std::span<const uint32_t> Of(int request) const {
    if (!AnyOf(request) || await().empty()) return {};
    const TokenMask& mask = await()[std::ranges::lower_bound(requests, request) - requests.begin()];
    return mask == nullptr ? std::span<const uint32_t>() : *mask;
  }

  std::span<const int> requests;  // Which of the step's sample requests are masked, in order.

  // Waits for the masks, and returns one for each of `requests`. A null one allows every token. If
  // they will never come it returns none at all: the step runs to its end without them, so that the
  // ranks stay in line, and its caller throws the results away. Later calls return the same.
  absl::FunctionRef<std::span<const TokenMask>()> await;
};

// Bits past the end of the vocabulary do not count.
inline bool AllowsAnyBut(std::span<const TokenId> excluded, std::span<const uint32_t> mask,
                         int vocab_size) {
  for (int word = 0; word < std::ssize(mask); ++word) {
    for (uint32_t bits = mask[word]; bits != 0; bits &= bits - 1) {
      const TokenId token = (32 * word) + std::countr_zero(bits);
      if (token < vocab_size && std::ranges::count(excluded, token) == 0) return true;
    }
  }
  return false;
}

// The bans that hold under a mask. A grammar that can only end wins over `min_tokens`.
inline std::span<const TokenId> BansUnder(std::span<const uint32_t> mask, const SampleRow& row,
                                          int vocab_size) {
  const bool hold = row.banned_tokens.empty() || AllowsAnyBut(row.banned_tokens, mask, vocab_size);
  return hold ? row.banned_tokens : std::span<const TokenId>();
}

}  // namespace cistern
