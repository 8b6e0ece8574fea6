// The layout of an 8-bit pool, whose numbers kernels/kv_codes.h describes. One head's part of a
// block has kCodedRows rows of head_size codes, and then each row's CodeScale. The keys' rows come
// before the values'. No stored value widens to an infinity or a NaN.
#pragma once

#include "kernels/cuda/device/kv_pool.cuh"
#include "kernels/cuda/device/numbers.cuh"
#include "kernels/kv_codes.h"

namespace cistern::cuda {

inline constexpr int kCodedRows = 2 * kBlockSize;

// Of the block that has this position.
__device__ inline std::byte* CodedPartOf(const KvLayer& kv, const BlockId* block_table,
                                         int position, int kv_head) {
  return kv.data + (PartIndexOf(kv, block_table, position, kv_head) * kCodedRows *
                    HeadBytes(KvFormat::kInt8, kv.head_size));
}

template <typename Byte>
__device__ auto* ScalesOf(Byte* part, ptrdiff_t head_size) {
  using Scale = std::conditional_t<std::is_const_v<Byte>, const CodeScale, CodeScale>;
  return reinterpret_cast<Scale*>(part + (kCodedRows * head_size));
}

// The codes of a vector's elements, the first in the lowest byte.
__device__ inline uint2 EncodeVector(KvFormat format, const Vector& elements, CodeScale scale) {
  const float inverse = 1 / scale.scale();
  std::array<uint32_t, 2> words{};
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    const float number = (elements[i] - scale.offset()) * inverse;
    const uint32_t code = format == KvFormat::kFp8 ? Fp8Code(number) : Int8Code(number);
    words[i / 4] |= code << (8 * (i % 4));
  }
  return {words[0], words[1]};
}

// The elements that a vector's codes stand for, as they would lie in a pool of T.
template <typename T>
__device__ uint4 WidenVector(KvFormat format, uint2 codes, CodeScale scale) {
  const auto widen = [&](const auto& number_of) -> uint4 {
    const auto pair = [&](uint32_t word, int byte) {
      return Pack<T>(fmaf(number_of(word, byte), scale.scale(), scale.offset()),
                     fmaf(number_of(word, byte + 1), scale.scale(), scale.offset()));
    };
    return {pair(codes.x, 0), pair(codes.x, 2), pair(codes.y, 0), pair(codes.y, 2)};
  };
  if (format == KvFormat::kFp8) {
    return widen([](uint32_t word, int byte) {
      const int shifted = static_cast<int>(word << (24 - (8 * byte))) >> (24 - kFp8Shift);
      return __uint_as_float(shifted & kFp8Mask) * kFp8Factor;
    });
  }
  // A GPU converts integers slowly. So the code plus 128 becomes the low byte of the float 2^23.
  return widen([](uint32_t word, int byte) {
    const uint32_t bits = __byte_perm(word ^ 0x80808080U, 0x4B000000U, 0x7650 + byte);
    return __uint_as_float(bits) - (0x1p23F + 128);
  });
}

}  // namespace cistern::cuda
