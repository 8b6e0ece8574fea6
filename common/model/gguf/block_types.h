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

  // Unpacks whole blocks into the spans of `row` from `first_span` on.
  void (*unpack)(std::span<const uint8_t> blocks, size_t block_bytes, size_t first_span,
                 const QuantRow<std::byte>& row);
};

std::span<const GgufBlockType> GgufBlockTypes();

}  // namespace cistern
