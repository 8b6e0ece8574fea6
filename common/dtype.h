#pragma once

#include <cstdint>

namespace cistern {

// How a number is stored. Sums are always in 32 bits.
enum class DType : uint8_t { kBf16, kF16, kF32 };

constexpr int BytesOf(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

constexpr const char* NameOf(DType dtype) {
  if (dtype == DType::kF32) return "f32";
  return dtype == DType::kF16 ? "f16" : "bf16";
}

}  // namespace cistern
