// How weights are stored, in a checkpoint or in a worker's memory. To add a format, add its value
// here: the compiler then names each switch that must handle it.
#pragma once

#include <cstdint>
#include <cstdlib>

#include "common/check.h"
#include "common/dtype.h"

namespace cistern {

// Model identities hash these values and their names, so neither may change. Wherever the format is
// kQuantized, a QuantFormat says the rest.
enum class StorageFormat : uint8_t { kBf16 = 0, kF16 = 1, kF32 = 2, kQuantized = 3 };

constexpr const char* NameOf(StorageFormat format) {
  switch (format) {
    case StorageFormat::kBf16:
      return "bf16";
    case StorageFormat::kF16:
      return "f16";
    case StorageFormat::kF32:
      return "f32";
    case StorageFormat::kQuantized:
      return "quantised";
  }
  std::abort();
}

// The size of that many plain numbers. Quantised rows have their sizes in common/quant_format.h.
constexpr int64_t BytesOf(StorageFormat format, int64_t num_elements) {
  switch (format) {
    case StorageFormat::kBf16:
    case StorageFormat::kF16:
      return 2 * num_elements;
    case StorageFormat::kF32:
      return 4 * num_elements;
    case StorageFormat::kQuantized:
      break;
  }
  FailCheck("the format is a plain one", __FILE__, __LINE__);
}

// The format that stores plain numbers of this type.
constexpr StorageFormat StorageFormatOf(DType dtype) {
  switch (dtype) {
    case DType::kBf16:
      return StorageFormat::kBf16;
    case DType::kF16:
      return StorageFormat::kF16;
    case DType::kF32:
      return StorageFormat::kF32;
  }
  std::abort();
}

}  // namespace cistern
