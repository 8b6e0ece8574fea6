#include "kernels/cpu/elementwise.h"

#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <type_traits>

#include "kernels/cpu/attention/write_codes.h"
#include "kernels/cpu/indexing.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/elementwise.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {
namespace {

void Rotate(std::span<const float> angles, float* head) {
  const int half = static_cast<int>(angles.size() / 2);
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Vec cosine = LoadUpTo(count, &angles[i]);
    const Vec sine = LoadUpTo(count, &angles[half + i]);
    const Vec a = LoadUpTo(count, head + i);
    const Vec b = LoadUpTo(count, head + half + i);
    StoreUpTo(count, hn::NegMulAdd(b, sine, a * cosine), head + i);
    StoreUpTo(count, hn::MulAdd(a, sine, b * cosine), head + half + i);
  }
}

template <typename Stored>
void Narrow(const float* from, int count, Stored* to) {
  for (int i = 0; i < count; i += kLanes) {
    StoreUpTo(count - i, LoadUpTo(count - i, from + i), to + i);
  }
}

template <typename Stored>
void WriteKv(const float* keys, const float* values, const KvLayer& kv, BlockId block, int slot) {
  constexpr int kGroup = std::is_same_v<Stored, Bf16> ? 2 : 1;
  const int size = kv.head_size;
  for (int head = 0; head < kv.num_kv_heads; ++head) {
    std::array<Stored, kMaxHeadSize> narrow;
    Stored* value = RowOf(ValuesOf<Stored>(kv, block, head), slot / kGroup, kGroup * size);
    if constexpr (kGroup == 1) {
      Narrow(RowOf(values, head, size), size, value);
    } else {
      Narrow(RowOf(values, head, size), size, narrow.data());
      for (int i = 0; i < size; ++i) RowOf(value, i, kGroup)[slot % kGroup] = narrow[i];
    }
    Narrow(RowOf(keys, head, size), size, narrow.data());
    Stored* column = RowOf(KeysOf<Stored>(kv, block, head), slot, kGroup);
    for (int i = 0; i < size; i += kGroup) {
      std::memcpy(RowOf(column, i, kBlockSize), &narrow[i], kGroup * sizeof(Stored));
    }
  }
}

void ScaleRow(const float* x, int size, float factor, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    StoreUpTo(size - i, LoadUpTo(size - i, x + i) * Splat(factor), out + i);
  }
}

// Adds `delta`, unless it is null, and folds the results with sum = term(result, sum).
template <typename Term>
HWY_INLINE float AddAndSum(const float* delta, float* residual, int size, const Term& term) {
  Vec sum = Splat(0);
  for (int i = 0; i < size; i += kLanes) {
    const int count = size - i;
    Vec v = LoadUpTo(count, residual + i);
    if (delta != nullptr) {
      v = v + LoadUpTo(count, delta + i);
      StoreUpTo(count, v, residual + i);
    }
    sum = term(v, sum);
  }
  return Sum(sum);
}

void AddAndNormRow(const float* delta, float* residual, const Norm& norm, float* out) {
  const int size = static_cast<int>(norm.scale.size());
  float* x = residual;
  if (norm.kind == NormKind::kLayer) {
    const float sum = AddAndSum(delta, residual, size, [](Vec v, Vec s) HWY_ATTR { return v + s; });
    const Vec mean = Splat(sum / static_cast<float>(size));
    for (int i = 0; i < size; i += kLanes) {
      StoreUpTo(size - i, LoadUpTo(size - i, residual + i) - mean, out + i);
    }
    x = out;
    delta = nullptr;
  }
  const float squares =
      AddAndSum(delta, x, size, [](Vec v, Vec s) HWY_ATTR { return hn::MulAdd(v, v, s); });
  const Vec factor = Splat(1 / std::sqrt((squares / static_cast<float>(size)) + norm.epsilon));
  for (int i = 0; i < size; i += kLanes) {
    const int count = size - i;
    Vec v = LoadUpTo(count, x + i) * factor * LoadUpTo(count, &norm.scale[i]);
    if (norm.kind == NormKind::kLayer) v += LoadUpTo(count, &norm.shift[i]);
    StoreUpTo(count, v, out + i);
  }
}

void SumRows(const float* rows, int num_rows, size_t stride, std::span<float> out) {
  const int size = static_cast<int>(out.size());
  for (int i = 0; i < size; i += kLanes) {
    Vec sum = LoadUpTo(size - i, rows + i);
    for (int row = 1; row < num_rows; ++row) sum += LoadUpTo(size - i, rows + (row * stride) + i);
    StoreUpTo(size - i, sum, &out[i]);
  }
}

// Computed from e^-|x|, which cannot overflow.
HWY_INLINE Vec Sigmoid(Vec x) {
  const Vec decay = Exp(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < Splat(0), decay, Splat(1)) / (Splat(1) + decay);
}

Vec NormalDistribution(Vec x) {
  std::array<float, kLanes> lanes;
  Store(x * Splat(-std::numbers::sqrt2_v<float> / 2), lanes.data());
  for (float& lane : lanes) lane = std::erfc(lane) / 2;
  return Load(lanes.data());
}

template <typename Curve>
HWY_INLINE void ActivateBy(std::span<const float> x, std::span<float> out, const Curve& curve) {
  const int size = static_cast<int>(out.size());
  for (int i = 0; i < size; i += kLanes) {
    const int count = size - i;
    Vec v = LoadUpTo(count, &x[i]);
    v *= curve(v);
    if (x.size() != out.size()) v *= LoadUpTo(count, &x[size + i]);
    StoreUpTo(count, v, &out[i]);
  }
}

void ActivateRow(Activation activation, std::span<const float> x, std::span<float> out) {
  switch (activation) {
    case Activation::kSilu:
      ActivateBy(x, out, [](Vec v) HWY_ATTR { return Sigmoid(v); });
      break;
    case Activation::kGelu:
      ActivateBy(x, out, [](Vec v) HWY_ATTR { return NormalDistribution(v); });
      break;
    case Activation::kGeluTanh:
      ActivateBy(x, out, [](Vec v) HWY_ATTR {
        return Sigmoid(v * hn::MulAdd(v * v, Splat(kGeluCubic), Splat(kGeluLinear)));
      });
      break;
  }
}

void RopeAndWriteKvRow(std::span<const float> angles, std::span<float> qkv, const KvLayer& kv,
                       BlockId block, int slot) {
  const int kv_size = kv.num_kv_heads * kv.head_size;
  const float* values = qkv.last(kv_size).data();
  for (float* head = qkv.data(); head != values; head += kv.head_size) Rotate(angles, head);
  switch (kv.format) {
    case KvFormat::kBf16:
      WriteKv<Bf16>(values - kv_size, values, kv, block, slot);
      break;
    case KvFormat::kF16:
      WriteKv<F16>(values - kv_size, values, kv, block, slot);
      break;
    case KvFormat::kF32:
      WriteKv<float>(values - kv_size, values, kv, block, slot);
      break;
    case KvFormat::kInt8:
    case KvFormat::kFp8:
      WriteCodes(qkv, kv, block, slot);
      break;
  }
}

}  // namespace
}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cistern::cpu {

HWY_EXPORT(ScaleRow);
HWY_EXPORT(AddAndNormRow);
HWY_EXPORT(SumRows);
HWY_EXPORT(ActivateRow);
HWY_EXPORT(RopeAndWriteKvRow);

void ScaleRow(const float* x, int size, float factor, float* out) {
  HWY_DYNAMIC_DISPATCH(ScaleRow)(x, size, factor, out);
}

void AddAndNormRow(const float* delta, float* residual, const Norm& norm, float* out) {
  HWY_DYNAMIC_DISPATCH(AddAndNormRow)(delta, residual, norm, out);
}

void SumRows(const float* rows, int num_rows, size_t stride, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(SumRows)(rows, num_rows, stride, out);
}

void ActivateRow(Activation activation, std::span<const float> x, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(ActivateRow)(activation, x, out);
}

// All layers share the result, so it can afford the C library's exact reduction of large angles.
void RotaryAnglesRow(int position, std::span<const float> frequencies, float magnitude,
                     float* out) {
  for (size_t i = 0; i < frequencies.size(); ++i) {
    const float angle = static_cast<float>(position) * frequencies[i];
    out[i] = std::cos(angle) * magnitude;
    out[frequencies.size() + i] = std::sin(angle) * magnitude;
  }
}

void RopeAndWriteKvRow(std::span<const float> angles, std::span<float> qkv, const KvLayer& kv,
                       BlockId block, int slot) {
  HWY_DYNAMIC_DISPATCH(RopeAndWriteKvRow)(angles, qkv, kv, block, slot);
}

}  // namespace cistern::cpu
#endif
