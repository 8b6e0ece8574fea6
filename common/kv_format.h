// How keys and values are stored in the KV pool. To add a format, add its value here: the compiler
// then names each switch that must handle it.
#pragma once

#include <cstdint>
#include <cstdlib>

#include "common/dtype.h"

namespace cistern {

// The 8-bit formats keep four bytes of scale for each token's key in each head, and for its value.
enum class KvFormat : uint8_t { kBf16, kF16, kF32, kInt8, kFp8 };

// The size of one token's key for one head. Its value has the same size.
constexpr int64_t HeadBytes(KvFormat format, int64_t head_size) {
  switch (format) {
    case KvFormat::kBf16:
    case KvFormat::kF16:
      return 2 * head_size;
    case KvFormat::kF32:
      return 4 * head_size;
    case KvFormat::kInt8:
    case KvFormat::kFp8:
      return head_size + 4;
  }
  std::abort();
}

// The format that stores plain numbers of this type.
constexpr KvFormat KvFormatOf(DType dtype) {
  switch (dtype) {
    case DType::kBf16:
      return KvFormat::kBf16;
    case DType::kF16:
      return KvFormat::kF16;
    case DType::kF32:
      return KvFormat::kF32;
  }
  std::abort();
}

}  // namespace cistern
