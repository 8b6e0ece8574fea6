// The quantised GGUF types that Cistern runs, and how each one's blocks become a QuantRow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "common/quant_format.h"
#include "common/quant_row.h"

namespace cistern {

// A block is one span of the format.
struct GgufBlockType {
  std::string_view name;  // As in kGgufTensorTypes.
  QuantFormat format;

  // Unpacks one block into span `index` of `row`.
  void (*unpack)(const uint8_t* block, size_t index, const QuantRow<std::byte>& row);
};

std::span<const GgufBlockType> GgufBlockTypes();

}  // namespace cistern
