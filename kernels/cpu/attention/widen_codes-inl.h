// Widens a segment of an 8-bit pool into scratch memory, in the layout of an f32 or a bf16 pool.
// Attention's steps then run on that copy, so all the queries of a run share the cost of widening.
#if defined(CISTERN_KERNELS_CPU_WIDEN_CODES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef CISTERN_KERNELS_CPU_WIDEN_CODES_INL_H_
#undef CISTERN_KERNELS_CPU_WIDEN_CODES_INL_H_
#else
#define CISTERN_KERNELS_CPU_WIDEN_CODES_INL_H_
#endif

#include <cstdint>

#include "kernels/cpu/attention/segment_fetcher.h"
#include "kernels/cpu/indexing.h"
#include "kernels/cpu/simd-inl.h"
#include "kernels/kv_codes.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {

// The scales of the keys from `token` on, and that of one token's value in every lane.
HWY_INLINE Vec KeyScalesOf(const CodedPart& part, int token) {
  return hn::BitCast(Floats(), hn::LoadU(Words(), part.key_scales + token));
}
HWY_INLINE Vec ValueScalesOf(const CodedPart& part, int token) {
  return hn::BitCast(Floats(), hn::Set(Words(), part.value_scales[token]));
}

// The elements that a vector of codes stands for. `scales` has a CodeScale's bits in each lane.
template <KvFormat kFormat>
HWY_INLINE Vec WidenCodes(const int8_t* codes, Vec scales) {
  const auto integers =
      hn::PromoteTo(hn::Rebind<int32_t, Floats>(), hn::LoadU(hn::Rebind<int8_t, Floats>(), codes));
  if constexpr (kFormat == KvFormat::kFp8) {
    const auto bits = hn::ShiftLeft<kFp8Shift>(hn::BitCast(Words(), integers));
    return hn::BitCast(Floats(), bits & hn::Set(Words(), kFp8Mask)) * Splat(kFp8Factor) *
           LowBf16(scales);
  } else {
    return hn::MulAdd(hn::ConvertTo(Floats(), integers), LowBf16(scales), HighBf16(scales));
  }
}

// Rounds each lane of both to bf16, with ties away from zero, and pairs them.
HWY_INLINE Vec PairLanes(Vec first, Vec second) {
  const auto half = hn::Set(Words(), 0x8000);
  const auto low = hn::ShiftRight<16>(hn::BitCast(Words(), first) + half);
  return hn::Or(hn::BitCast(Floats(), low),
                HighBf16(hn::BitCast(Floats(), hn::BitCast(Words(), second) + half)));
}

// Widens one head's part of a block. Both layouts have rows of values and then rows of keys, and
// bf16 joins each two rows into one. A store that overhangs a row of values is overwritten later.
template <KvFormat kFormat, bool kPairs>
void WidenPart(const CodedPart& part, ptrdiff_t size, SegmentFetcher& fetcher, float* to) {
  constexpr int kRowsJoined = kPairs ? 2 : 1;
  const auto widen = [](const int8_t* codes, ptrdiff_t stride, Vec scales,
                        Vec next_scales) HWY_ATTR {
    const Vec first = WidenCodes<kFormat>(codes, scales);
    if constexpr (!kPairs) return first;
    return PairLanes(first, WidenCodes<kFormat>(codes + stride, next_scales));
  };
  int num_stored = 0;
  const auto store = [&](Vec v, float* place) HWY_ATTR {
    Store(v, place);
    if (++num_stored % (SegmentFetcher::kBytesPerFetch / sizeof(v)) == 0) fetcher.Fetch();
  };

  for (int token = 0; token < kBlockSize; token += kRowsJoined, to += size) {
    const int8_t* codes = RowOf(part.values, token, size);
    const Vec scales = ValueScalesOf(part, token);
    const Vec next_scales = ValueScalesOf(part, token + kRowsJoined - 1);
    for (ptrdiff_t i = 0; i < size; i += kLanes) {
      store(widen(codes + i, size, scales, next_scales), to + i);
    }
  }
  for (int token = 0; token < kBlockSize; token += kLanes) {
    const Vec scales = KeyScalesOf(part, token);
    const int8_t* codes = part.keys + token;
    for (ptrdiff_t row = 0; row < size / kRowsJoined; ++row) {
      store(widen(RowOf(codes, row * kRowsJoined, kBlockSize), kBlockSize, scales, scales),
            RowOf(to + token, row, kBlockSize));
    }
  }
}

// `wide` has one head, and gets the segment's blocks in order.
template <KvFormat kFormat>
void WidenSegment(const KvLayer& kv, const Segment& segment, SegmentFetcher& fetcher,
                  const KvLayer& wide) {
  auto* widen_part = WidenPart<kFormat, /*kPairs=*/false>;
#if HWY_TARGET == HWY_AVX3
  if (wide.format == KvFormat::kBf16) widen_part = WidenPart<kFormat, /*kPairs=*/true>;
#endif
  for (int i = 0; i < std::ssize(segment.blocks); ++i) {
    widen_part(CodedPart(kv, segment.blocks[i], segment.kv_head), kv.head_size, fetcher,
               reinterpret_cast<float*>(PartOf(wide, BlockId(i), /*head=*/0)));
  }
}

}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
