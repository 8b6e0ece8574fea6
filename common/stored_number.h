// The plain numbers of a checkpoint, one at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <span>

#include "common/storage_format.h"

namespace cistern::stored {

// Each of these is one stored number, which converts to and from a float.
struct Bf16 {
  static Bf16 From(float value) {
    if (std::isnan(value)) return {0x7FC0U};
    const auto wide = std::bit_cast<uint32_t>(value);
    return {static_cast<uint16_t>((wide + 0x7FFFU + ((wide >> 16U) & 1U)) >> 16U)};
  }

  float ToFloat() const { return std::bit_cast<float>(uint32_t{bits} << 16U); }

  uint16_t bits;
};

struct F16 {
  static F16 From(float value) {
    if (std::isnan(value)) return {0x7E00U};
    const uint32_t sign = std::signbit(value) ? 0x8000U : 0;
    const float magnitude = std::abs(value);
    if (magnitude >= 0x1p16F) return {static_cast<uint16_t>(sign | 0x7C00U)};
    // Adding 2^13 times a number's leading power of two rounds it to 11 bits, ties to even.
    const auto leading = std::bit_cast<float>(std::bit_cast<uint32_t>(magnitude) & 0x7F800000U);
    const float power = std::max(leading, 0x1p-14F) * 0x1p13F;
    const auto rounded = std::bit_cast<uint32_t>(((magnitude + power) - power) * 0x1p-112F);
    return {static_cast<uint16_t>(sign | (rounded >> 13U))};
  }

  float ToFloat() const {
    const uint32_t sign = (bits & 0x8000U) << 16U;
    const uint32_t rest = (bits & 0x7FFFU) << 13U;
    if ((bits & 0x7C00U) == 0x7C00U) return std::bit_cast<float>(sign | 0x7F800000U | rest);
    // The two types' exponents are biased 112 apart.
    return std::bit_cast<float>(sign | rest) * 0x1p112F;
  }

  uint16_t bits;
};

struct F32 {
  static F32 From(float number) { return {number}; }
  float ToFloat() const { return value; }

  float value;
};

// Calls `body` with a value of the type that the format stores, and returns its result.
template <typename Body>
auto WithStoredType(StorageFormat format, const Body& body) {
  switch (format) {
    case StorageFormat::kBf16:
      return body(Bf16());
    case StorageFormat::kF16:
      return body(F16());
    case StorageFormat::kF32:
      return body(F32());
    case StorageFormat::kQuantized:
      break;
  }
  std::abort();
}

template <typename Stored>
float Load(std::span<const std::byte> numbers, size_t index) {
  Stored number;
  std::memcpy(&number, &numbers[index * sizeof(number)], sizeof(number));
  return number.ToFloat();
}

template <typename Stored>
void Store(float value, std::span<std::byte> numbers, size_t index) {
  const Stored number = Stored::From(value);
  std::memcpy(&numbers[index * sizeof(number)], &number, sizeof(number));
}

}  // namespace cistern::stored
