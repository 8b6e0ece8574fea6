#include "kernels/cpu/attention/write_codes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/indexing.h"
#include "kernels/kv_codes.h"

namespace cistern::cpu {
namespace {

// Replaces each two elements that are `distance` apart by their sum and their difference. It takes
// kWidth neighbours at a time, for the compiler to put in one vector.
template <int kWidth>
void Butterflies(std::span<float> x, size_t distance) {
  for (size_t i = 0; i < x.size() / 2; i += kWidth) {
    float* low = &x[i + (i & ~(distance - 1))];
    std::array<float, kWidth> a;
    std::array<float, kWidth> b;
    std::memcpy(a.data(), low, sizeof(a));
    std::memcpy(b.data(), low + distance, sizeof(b));
    for (int k = 0; k < kWidth; ++k) low[k] = a[k] + b[k];
    for (int k = 0; k < kWidth; ++k) low[distance + k] = a[k] - b[k];
  }
}

// Multiplies each run of `size` elements by the orthogonal Hadamard matrix of that size.
void MultiplyByHadamard(std::span<float> x, int size) {
  Butterflies<1>(x, 1);
  if (size > 2) Butterflies<2>(x, 2);
  for (int distance = 4; distance < size; distance *= 2) Butterflies<4>(x, distance);
  ScaleRow(x.data(), static_cast<int>(x.size()), 1 / std::sqrt(static_cast<float>(size)), x.data());
}

CodeScale ScaleOfHead(KvFormat format, std::span<const float> head) {
  float least = head[0];
  float most = head[0];
  float poison = 0;  // NaN if any element is not finite.
  for (size_t i = 0; i < head.size(); i += 2) {
    const float smaller = std::min(head[i], head[i + 1]);
    const float larger = std::max(head[i], head[i + 1]);
    least = std::min(least, smaller);
    most = std::max(most, larger);
    poison += (head[i] * 0) + (head[i + 1] * 0);
  }
  return poison == 0 ? CodeScale::For(format, least, most) : CodeScale::NotFinite();
}

// Takes kWidth elements at a time, for the compiler to vectorise.
template <uint8_t (&kCodeOf)(float), size_t kWidth>
void EncodeElements(std::span<const float> head, CodeScale scale, int8_t* codes, int stride) {
  const float inverse = 1 / scale.scale();
  for (size_t i = 0; i < head.size(); i += kWidth) {
    std::array<uint8_t, kWidth> run;
    for (size_t k = 0; k < kWidth; ++k) run[k] = kCodeOf((head[i + k] - scale.offset()) * inverse);
    for (size_t k = 0; k < kWidth; ++k, codes += stride) *codes = static_cast<int8_t>(run[k]);
  }
}

// Writes a key's or a value's codes, `stride` bytes apart, and returns their scale.
CodeScale EncodeHead(KvFormat format, std::span<const float> head, int8_t* codes, int stride) {
  const CodeScale scale = ScaleOfHead(format, head);
  const bool wide = head.size() % 16 == 0;
  if (format == KvFormat::kFp8) {
    (wide ? EncodeElements<Fp8Code, 16> : EncodeElements<Fp8Code, 2>)(head, scale, codes, stride);
  } else {
    (wide ? EncodeElements<Int8Code, 16> : EncodeElements<Int8Code, 2>)(head, scale, codes, stride);
  }
  return scale;
}

}  // namespace

void WriteCodes(std::span<float> qkv, const KvLayer& kv, BlockId block, int slot) {
  const size_t size = kv.head_size;
  const size_t kv_size = kv.num_kv_heads * size;
  const std::span<float> queries_and_keys = qkv.first(qkv.size() - kv_size);
  MultiplyByHadamard(queries_and_keys, HadamardSize(kv.head_size));
  for (int head = 0; head < kv.num_kv_heads; ++head) {
    const CodedPart part(kv, block, head);
    const std::span<const float> key = queries_and_keys.last(kv_size).subspan(head * size, size);
    const std::span<const float> value = qkv.last(kv_size).subspan(head * size, size);
    part.key_scales[slot] = EncodeHead(kv.format, key, part.keys + slot, kBlockSize).bits;
    part.value_scales[slot] =
        EncodeHead(kv.format, value, RowOf(part.values, slot, kv.head_size), 1).bits;
  }
}

}  // namespace cistern::cpu
