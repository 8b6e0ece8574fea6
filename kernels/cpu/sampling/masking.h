// Narrows a row of scores to what a token mask allows.
#pragma once

#include <cstdint>
#include <span>

#include "common/ids.h"

namespace cistern::cpu {

// Gives each token that the mask forbids a score of minus infinity, and drops the 32 scores of each
// word that allows nothing. Returns the number of scores left, which keep their order. So the
// sparser the mask, the less there is to draw from. `scores` covers every word.
int PackAllowed(std::span<const uint32_t> mask, float* scores);

// The token whose score PackAllowed moved to `index`.
TokenId TokenAtPacked(std::span<const uint32_t> mask, int index);

}  // namespace cistern::cpu
