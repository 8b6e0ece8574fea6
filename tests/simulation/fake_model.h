// A model whose "keys and values" are a fingerprint of all that real ones depend on. Any slot that
// is stale, shared wrongly or overwritten then changes the output.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "common/sampling_params.h"
#include "common/token_mask.h"

namespace cistern::simulation {

// So few tokens that prompts share prefixes, and choices repeat each other, by chance.
inline constexpr int kVocabSize = 3;

// The logits after a prefix are not finite if its fingerprint is a multiple of this.
inline constexpr uint64_t kNotFinitePeriod = 4001;

// A rank crashes when it computes this token. Only prompts have it.
inline constexpr TokenId kPoisonToken = kVocabSize;

using Fingerprint = uint64_t;

// SplitMix64's finaliser.
constexpr uint64_t Mix(uint64_t state, uint64_t value) {
  uint64_t bits = state * 31 + value + 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// A worker is not told a sequence's tenant, so the simulation keeps it in the seed's lowest bit.
constexpr uint8_t TenantOfSeed(uint64_t seed) { return seed & 1; }
constexpr Fingerprint EmptyPrefix(uint64_t seed) { return TenantOfSeed(seed); }

constexpr TokenLogprob Score(Fingerprint prefix, TokenId token) {
  return {token, -static_cast<float>(Mix(prefix, token) % 100000)};
}

// The grammar bans one token, which depends on all those before it.
inline TokenMask MaskAfter(Fingerprint prefix) {
  return std::make_shared<std::vector<uint32_t>>(1, ~(1U << (prefix % kVocabSize)));
}

inline TokenLogprob Sample(Fingerprint prefix, uint64_t seed, int choice, const TokenMask& mask) {
  const auto token = static_cast<TokenId>(Mix(Mix(prefix, seed), choice) % kVocabSize);
  const bool is_allowed = mask == nullptr || (mask->front() & (1U << token)) != 0;
  return Score(prefix, is_allowed ? token : (token + 1) % kVocabSize);
}

}  // namespace cistern::simulation
