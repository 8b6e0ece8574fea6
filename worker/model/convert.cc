#include "worker/model/convert.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace cistern {
namespace {

float Bf16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

float F16ToFloat(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16U;
  const uint32_t rest = (bits & 0x7FFFU) << 13U;
  if ((bits & 0x7C00U) == 0x7C00U) return std::bit_cast<float>(sign | 0x7F800000U | rest);
  // The two types' exponents are biased 112 apart.
  return std::bit_cast<float>(sign | rest) * 0x1p112F;
}

float NumberAt(DType dtype, std::span<const std::byte> numbers, size_t index) {
  if (dtype == DType::kF32) {
    uint32_t bits = 0;
    std::memcpy(&bits, &numbers[index * sizeof(bits)], sizeof(bits));
    return std::bit_cast<float>(bits);
  }
  uint16_t half = 0;
  std::memcpy(&half, &numbers[index * sizeof(half)], sizeof(half));
  return dtype == DType::kBf16 ? Bf16ToFloat(half) : F16ToFloat(half);
}

// The first half of `numbers` holds 16-bit values. Going backwards overwrites none that is unread.
void WidenInPlace(DType stored, std::span<std::byte> numbers) {
  for (size_t i = numbers.size() / sizeof(float); i-- > 0;) {
    const float value = NumberAt(stored, numbers, i);
    std::memcpy(&numbers[i * sizeof(value)], &value, sizeof(value));
  }
}

uint16_t FloatToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7FC0U : (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
}

uint16_t FloatToF16(float value) {
  if (std::isnan(value)) return 0x7E00U;
  const uint32_t sign = std::signbit(value) ? 0x8000U : 0;
  const float magnitude = std::abs(value);
  if (magnitude >= 0x1p16F) return sign | 0x7C00U;
  // Adding 2^13 times a number's leading power of two rounds it to 11 bits, ties to even.
  const auto leading = std::bit_cast<float>(std::bit_cast<uint32_t>(magnitude) & 0x7F800000U);
  const float power = std::max(leading, 0x1p-14F) * 0x1p13F;
  return sign | (std::bit_cast<uint32_t>(((magnitude + power) - power) * 0x1p-112F) >> 13U);
}

void NarrowInPlace(DType to, std::span<std::byte> numbers) {
  for (size_t i = 0; i < numbers.size() / sizeof(float); ++i) {
    const float value = NumberAt(DType::kF32, numbers, i);
    const uint16_t narrow = to == DType::kBf16 ? FloatToBf16(value) : FloatToF16(value);
    std::memcpy(&numbers[i * sizeof(narrow)], &narrow, sizeof(narrow));
  }
}

}  // namespace

void ConvertInPlace(DType from, DType to, std::span<std::byte> room) {
  if (from != DType::kF32) WidenInPlace(from, room);
  if (to != DType::kF32) NarrowInPlace(to, room);
}

double SumOfSquares(DType dtype, std::span<const std::byte> numbers) {
  double sum = 0;
  for (size_t i = 0; i < numbers.size() / BytesOf(dtype); ++i) {
    const double value = NumberAt(dtype, numbers, i);
    sum += value * value;
  }
  return sum;
}

}  // namespace cistern
