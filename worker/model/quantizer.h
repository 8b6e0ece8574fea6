// Turns plain weights into quantised ones as they load.
#pragma once

#include <cstddef>
#include <span>

#include "common/quant_format.h"
#include "common/storage_format.h"

namespace cistern {

// Makes one QuantRow, at the start of `out`, from a row of plain numbers in `from`. `format` is one
// that QuantFormatFor gives. The result depends on the row alone, and is the same on every CPU. A
// span that has a NaN or an infinity gets a NaN for its scale. Each number is first multiplied by
// its column's factor, unless there are none.
void QuantizeRow(std::span<const std::byte> row, StorageFormat from, const QuantFormat& format,
                 std::span<std::byte> out, std::span<const float> col_factors = {});

}  // namespace cistern
