#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "common/units.h"

namespace cistern {

// The tokens that may come next: token t is allowed if bit t % 32 of word t / 32 is set. It has
// MaskWordsFor(vocab_size) words, and allows at least one token. Equal masks may share a pointer.
using TokenMask = std::shared_ptr<const std::vector<uint32_t>>;

constexpr int MaskWordsFor(int vocab_size) { return CeilDiv(vocab_size, 32); }

}  // namespace cistern
