// How weights are stored, in a checkpoint or in a worker's memory. To add a format, add its value
// here: the compiler then names each switch that must handle it.
#pragma once

#include <cstdint>
#include <cstdlib>

#include "common/check.h"
#include "common/dtype.h"

namespace cistern {

// Model identities hash these values and their names, so neither may change.
enum class StorageFormat : uint8_t { kBf16 = 0, kF16 = 1, kF32 = 2 };

// A row of weights is a sequence of equal blocks, and can be cut only between them. A plain
// floating-point format has one element in a block.
struct StorageBlock {
  int elements = 1;
  int bytes = 0;  // Includes any scales that the elements share.
};

constexpr StorageBlock BlockOf(StorageFormat format) {
  switch (format) {
    case StorageFormat::kBf16:
    case StorageFormat::kF16:
      return {.elements = 1, .bytes = 2};
    case StorageFormat::kF32:
      return {.elements = 1, .bytes = 4};
  }
  std::abort();
}

constexpr const char* NameOf(StorageFormat format) {
  switch (format) {
    case StorageFormat::kBf16:
      return "bf16";
    case StorageFormat::kF16:
      return "f16";
    case StorageFormat::kF32:
      return "f32";
  }
  std::abort();
}

constexpr bool IsWholeBlocks(StorageFormat format, int64_t num_elements) {
  return num_elements % BlockOf(format).elements == 0;
}

// The size of that many consecutive elements, which must be whole blocks. Every size, offset and
// stride of a weight comes from here.
constexpr int64_t BytesOf(StorageFormat format, int64_t num_elements) {
  CISTERN_CHECK(IsWholeBlocks(format, num_elements));
  const StorageBlock block = BlockOf(format);
  return num_elements / block.elements * block.bytes;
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
