#include "worker/model/convert.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "common/check.h"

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

void NarrowToBf16InPlace(std::span<std::byte> numbers) {
  for (size_t i = 0; i < numbers.size() / sizeof(float); ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, &numbers[i * sizeof(bits)], sizeof(bits));
    const uint32_t rounded = bits + 0x7FFFU + ((bits >> 16U) & 1U);
    const uint16_t narrow = std::isnan(std::bit_cast<float>(bits)) ? 0x7FC0U : rounded >> 16U;
    std::memcpy(&numbers[i * sizeof(narrow)], &narrow, sizeof(narrow));
  }
}

}  // namespace

void ConvertInPlace(DType from, DType to, std::span<std::byte> room) {
  CISTERN_CHECK(to != DType::kF16);
  if (from != DType::kF32) WidenInPlace(from, room);
  if (to == DType::kBf16) NarrowToBf16InPlace(room);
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
