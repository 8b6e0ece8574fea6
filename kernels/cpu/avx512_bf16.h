// The two instructions of AVX-512 BF16, which Highway 1.0 lacks. As assembly they fit into code
// that is compiled for plain AVX-512. Both treat subnormal numbers as zero.
#pragma once

#include <cpuid.h>
#include <immintrin.h>

namespace cistern::cpu::avx512_bf16 {

inline bool CpuHasIt() {
  constexpr unsigned kBf16 = 1U << 5U;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) != 0 &&
         (features & kBf16) != 0;
}

// Each lane of `a` and `b` holds a pair of bf16 numbers. Adds their two products to the lane's sum.
[[gnu::target("avx512f"), gnu::always_inline]] inline __m512 AddDots(__m512 a, __m512 b,
                                                                     __m512 sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

// The numbers of `first` and then of `second`, rounded to the nearest bf16, two to a lane.
[[gnu::target("avx512f"), gnu::always_inline]] inline __m512 RoundToPairs(__m512 first,
                                                                          __m512 second) {
  __m512 pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
  return pairs;
}

}  // namespace cistern::cpu::avx512_bf16
