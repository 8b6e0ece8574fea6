// The instructions that multiply bytes, which Highway 1.0 lacks. Those that only some CPUs have are
// assembly, so that they fit into code that is compiled for plain AVX-512, AVX2 or NEON.
//
// AddDots adds to each 32-bit lane the four products of its bytes. PairSums adds neighbouring
// products in 16 bits, and AddWidened adds neighbours of those to 32-bit lanes. Activations are
// signed. Weights are unsigned on x86 and signed on Arm.
#pragma once

#if defined(__x86_64__)

#include <cpuid.h>
#include <immintrin.h>

#define CISTERN_BYTES_256 [[gnu::target("avx2"), gnu::always_inline]] inline
#define CISTERN_BYTES_512 [[gnu::target("avx512bw"), gnu::always_inline]] inline

namespace cistern::cpu::byte_dots {

// Whether the CPU has AddDots for vectors of this size: AVX-512 VNNI, or AVX-VNNI.
inline bool CpuHasDots(int vector_bytes) {
  unsigned eax = 0;
  unsigned ecx = 0;
  unsigned unused = 0;
  if (__get_cpuid_count(7, vector_bytes == 64 ? 0 : 1, &eax, &unused, &ecx, &unused) == 0) {
    return false;
  }
  return (vector_bytes == 64 ? ecx & (1U << 11U) : eax & (1U << 4U)) != 0;
}

CISTERN_BYTES_512 __m512i AddDots(__m512i weights, __m512i x, __m512i sums) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
  return sums;
}
CISTERN_BYTES_256 __m256i AddDots(__m256i weights, __m256i x, __m256i sums) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
  return sums;
}

CISTERN_BYTES_512 __m512i PairSums(__m512i weights, __m512i x) {
  return _mm512_maddubs_epi16(weights, x);
}
CISTERN_BYTES_256 __m256i PairSums(__m256i weights, __m256i x) {
  return _mm256_maddubs_epi16(weights, x);
}

// The same for signed weights, whose signs move to the activations.
CISTERN_BYTES_512 __m512i SignedPairSums(__m512i weights, __m512i x) {
  const __m512i flipped =
      _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(weights), _mm512_setzero_si512(), x);
  return PairSums(_mm512_abs_epi8(weights), flipped);
}
CISTERN_BYTES_256 __m256i SignedPairSums(__m256i weights, __m256i x) {
  return PairSums(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights));
}

CISTERN_BYTES_512 __m512i AddWidened(__m512i pairs, __m512i sums) {
  return _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}
CISTERN_BYTES_256 __m256i AddWidened(__m256i pairs, __m256i sums) {
  return _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

// Stops the compiler from regrouping a long sum, which would hold all of its terms at once.
CISTERN_BYTES_512 void KeepInRegister(__m512i& sums) { asm("" : "+v"(sums)); }
CISTERN_BYTES_256 void KeepInRegister(__m256i& sums) { asm("" : "+x"(sums)); }

}  // namespace cistern::cpu::byte_dots

#elif defined(__aarch64__)

#include <arm_neon.h>
#include <sys/auxv.h>

namespace cistern::cpu::byte_dots {

inline bool CpuHasDots(int /*vector_bytes*/) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }

[[gnu::always_inline]] inline int32x4_t AddDots(uint32x4_t weights, uint32x4_t x, int32x4_t sums) {
  asm(".arch armv8.2-a+crypto+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
      : "+w"(sums)
      : "w"(weights), "w"(x));
  return sums;
}

[[gnu::always_inline]] inline int16x8_t PairSums(uint32x4_t weights, uint32x4_t x) {
  const int8x16_t a = vreinterpretq_s8_u32(weights);
  const int8x16_t b = vreinterpretq_s8_u32(x);
  return vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
}

[[gnu::always_inline]] inline int16x8_t SignedPairSums(uint32x4_t weights, uint32x4_t x) {
  return PairSums(weights, x);
}

[[gnu::always_inline]] inline int32x4_t AddWidened(int16x8_t pairs, int32x4_t sums) {
  return vpadalq_s16(sums, pairs);
}

template <typename Vector>
[[gnu::always_inline]] inline void KeepInRegister(Vector& sums) {
  asm("" : "+w"(sums));
}

}  // namespace cistern::cpu::byte_dots

#endif
