#pragma once

#include <algorithm>
#include <cstdint>

#include "common/model/quantized/quantized_tensor.h"
#include "common/quant_format.h"

namespace cistern {

// How a module's codes lie in a safetensors file. A word has 32 bits, and its first code is in the
// lowest of them.
enum class Packing : uint8_t {
  kAwq,    // qweight, [cols, rows / 8]. A word has rows 0, 2, 4, 6, 1, 3, 5 and 7 of a column.
  kGptq,   // qweight, [cols / codes in a word, rows]. A word has consecutive columns of a row.
  kWords,  // weight_packed, [rows, cols / codes in a word].
  kBytes,  // weight, [rows, cols]. An integer is in two's complement.
};

// What a checkpoint's settings say about a quantised module.
struct PackScheme {
  // The scales and zero points are then transposed too.
  bool is_transposed() const { return packing == Packing::kAwq || packing == Packing::kGptq; }

  int codes_per_word() const { return 32 / BitsOf(code); }

  QuantizedTensor::Traits TraitsFor(int cols) const {
    const int span = group_size == 0 ? cols : std::min(group_size, cols);
    return {.format = {.code = code,
                       .span = span,
                       .scale_type = scale_type,
                       .offset = is_symmetric ? OffsetType::kNone : OffsetType::kZeroPoint},
            .cols = cols,
            .is_transposed = is_transposed(),
            .has_scattered_spans = has_activation_order && span < cols};
  }

  Packing packing = Packing::kBytes;
  CodeType code = CodeType::kInt8;
  int group_size = 0;      // The columns that share a scale, or zero for all of them.
  int rows_per_scale = 1;  // More than one in FP8's blocks.
  bool is_symmetric = true;
  bool zero_points_stored_minus_one = false;  // GPTQ's first checkpoint format.

  // The tensors overrule these two.
  bool has_activation_order = false;
  DType scale_type = DType::kF16;
};

}  // namespace cistern
