#include "kernels/cpu/sampling/masking.h"

#include <array>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sampling/masking.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {
namespace {

constexpr int kWordTokens = 32;

constexpr std::array<uint32_t, kWordTokens> kBits = [] {
  std::array<uint32_t, kWordTokens> bits{};
  for (unsigned i = 0; i < kWordTokens; ++i) bits[i] = 1U << i;
  return bits;
}();

int PackAllowed(std::span<const uint32_t> mask, float* scores) {
  const Words words;
  const Vec forbidden = Splat(-std::numeric_limits<float>::infinity());
  float* to = scores;
  for (const float* from = scores; const uint32_t word : mask) {
    const bool is_in_place = ~word == 0 && from == to;
    if (word != 0 && !is_in_place) {
      CISTERN_UNROLL for (int i = 0; i < kWordTokens; i += kLanes) {
        const auto allowed = hn::TestBit(hn::Set(words, word), hn::LoadU(words, &kBits[i]));
        Store(hn::IfThenElse(hn::RebindMask(Floats(), allowed), Load(from + i), forbidden), to + i);
      }
    }
    from += kWordTokens;
    to += word == 0 ? 0 : kWordTokens;
  }
  return static_cast<int>(to - scores);
}

}  // namespace
}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cistern::cpu {

HWY_EXPORT(PackAllowed);

int PackAllowed(std::span<const uint32_t> mask, float* scores) {
  return HWY_DYNAMIC_DISPATCH(PackAllowed)(mask, scores);
}

TokenId TokenAtPacked(std::span<const uint32_t> mask, int index) {
  int word = -1;
  for (int left = index / 32; left >= 0;) left -= mask[++word] == 0 ? 0 : 1;
  return (32 * word) + (index % 32);
}

}  // namespace cistern::cpu
#endif
