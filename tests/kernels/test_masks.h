#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "common/ids.h"
#include "common/token_mask.h"

namespace cistern {

// It also sets the bits past the end of the vocabulary, which must not count.
inline TokenMask MaskOf(const std::vector<TokenId>& allowed, int vocab_size) {
  std::vector<uint32_t> words(MaskWordsFor(vocab_size));
  const auto set = [&](unsigned token) { words.at(token / 32) |= 1U << (token % 32); };
  std::ranges::for_each(allowed, set);
  for (int token = vocab_size; token % 32 != 0; ++token) set(token);
  return std::make_shared<std::vector<uint32_t>>(words);
}

}  // namespace cistern
