// Stands in for the header of this name: what Intel's manual says that the instructions do.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "hwy/highway.h"
#include "tests/kernels/cpu/imitation/units.h"

namespace cistern::cpu::byte_dots {

using Words = hwy::N_IMITATED::Lanes<uint32_t, 16>;
using Ints = hwy::N_IMITATED::Lanes<int32_t, 16>;
using Shorts = hwy::N_IMITATED::Lanes<int16_t, 32>;
using Bytes = hwy::N_IMITATED::Lanes<uint8_t, 64>;

// Every real CPU with AVX-512 BF16 has VNNI.
inline bool CpuHasDots(int /*vector_bytes*/) { return imitation::HasAvx512Bf16(); }

[[gnu::noinline]] inline Ints AddDots(const Words& weights, const Words& x, const Ints& sums) {
  Ints total = sums;
  for (int i = 0; i < 16; ++i) total[i] += imitation::DotOfBytes(weights[i], x[i]);
  return total;
}

// Saturates.
[[gnu::noinline]] inline Shorts PairSums(const Words& weights, const Words& x) {
  Shorts sums;
  for (int i = 0; i < 32; ++i) {
    const uint32_t pair = 0xFFFFU << (16 * (i % 2));
    const int sum = imitation::DotOfBytes(weights[i / 2] & pair, x[i / 2]);
    sums[i] = static_cast<int16_t>(std::clamp<int>(sum, INT16_MIN, INT16_MAX));
  }
  return sums;
}

[[gnu::noinline]] inline Shorts SignedPairSums(const Words& weights, const Words& x) {
  auto sizes = reinterpret_cast<Bytes>(weights);
  auto inputs = reinterpret_cast<Bytes>(x);
  for (int i = 0; i < 64; ++i) {
    if (sizes[i] < 128) continue;
    sizes[i] = -sizes[i];
    inputs[i] = -inputs[i];
  }
  return PairSums(reinterpret_cast<Words>(sizes), reinterpret_cast<Words>(inputs));
}

[[gnu::noinline]] inline Ints AddWidened(const Shorts& pairs, const Ints& sums) {
  Ints total = sums;
  for (int i = 0; i < 32; ++i) total[i / 2] += pairs[i];
  return total;
}

void KeepInRegister(auto& /*sums*/) {}

}  // namespace cistern::cpu::byte_dots
