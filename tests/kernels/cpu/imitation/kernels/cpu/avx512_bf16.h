// Stands in for the header of this name: what Intel's manual says that the instructions do.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "hwy/highway.h"
#include "tests/kernels/cpu/imitation/units.h"

namespace cistern::cpu::avx512_bf16 {

using Floats = hwy::N_IMITATED::Lanes<float, 16>;
using Words = hwy::N_IMITATED::Lanes<uint32_t, 16>;

inline bool CpuHasIt() { return imitation::HasAvx512Bf16(); }

[[gnu::noinline]] inline Floats AddDots(Floats a, Floats b, Floats sums) {
  const auto left = reinterpret_cast<Words>(a);
  const auto right = reinterpret_cast<Words>(b);
  for (int i = 0; i < 16; ++i) {
    const float sum = imitation::AddProductOfHalves(left[i], right[i], /*half=*/1, sums[i]);
    sums[i] = imitation::AddProductOfHalves(left[i], right[i], /*half=*/0, sum);
  }
  return sums;
}

[[gnu::noinline]] inline Floats RoundToPairs(Floats first, Floats second) {
  uint16_t halves[32];
  for (int i = 0; i < 32; ++i) {
    const float value = imitation::FlushToZero(i < 16 ? first[i] : second[i - 16]);
    const auto bits = std::bit_cast<uint32_t>(value);
    halves[i] =
        (std::isnan(value) ? bits | 0x400000U : bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
  }
  Floats pairs;
  std::memcpy(&pairs, halves, sizeof(pairs));
  return pairs;
}

}  // namespace cistern::cpu::avx512_bf16
