#pragma once

#include <cstdint>
#include <string_view>

#include "common/check.h"
#include "common/model/formats/stored_tensor.h"

namespace cistern {

// A refusal is one line. Otherwise each tensor is in the file, and has the bytes for its shape.
inline void CheckStoredTensors(const absl::StatusOr<StoredTensors>& tensors, int64_t file_bytes) {
  if (!tensors.ok()) {
    CISTERN_CHECK(MessageOf(tensors.status()).find('\n') == std::string_view::npos);
    return;
  }
  for (const auto& [name, tensor] : *tensors) {
    CISTERN_CHECK(tensor.offset_bytes >= 8 && tensor.size_bytes >= 0);
    CISTERN_CHECK(tensor.offset_bytes + tensor.size_bytes <= file_bytes);
    if (!tensor.format) continue;
    // An empty tensor's other extents may be huge.
    auto bytes = static_cast<double>(BytesOf(*tensor.format, 1));
    for (const int64_t extent : tensor.shape) bytes *= static_cast<double>(extent);
    CISTERN_CHECK(bytes == static_cast<double>(tensor.size_bytes));
  }
}

}  // namespace cistern
