// The type of activations. Weights have a StorageFormat, and the KV pool has a KvFormat.
//
// Code that depends on any of the three switches over every value, with no `default`. A new value
// then fails to compile until each such place handles it.
#pragma once

#include <cstdint>
#include <cstdlib>

namespace cistern {

// Whatever the activations' type, sums are in 32 bits.
enum class DType : uint8_t { kBf16, kF16, kF32 };

constexpr int BytesOf(DType dtype) {
  switch (dtype) {
    case DType::kBf16:
    case DType::kF16:
      return 2;
    case DType::kF32:
      return 4;
  }
  std::abort();
}

constexpr const char* NameOf(DType dtype) {
  switch (dtype) {
    case DType::kBf16:
      return "bf16";
    case DType::kF16:
      return "f16";
    case DType::kF32:
      return "f32";
  }
  std::abort();
}

}  // namespace cistern
