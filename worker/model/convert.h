#pragma once

#include <cstddef>
#include <span>

#include "common/storage_format.h"

namespace cistern {

// Converts the numbers at the start of `buffer`, which has four bytes for each of them. Widening to
// f32 is exact. Narrowing rounds to the nearest, ties to even.
void ConvertInPlace(StorageFormat from, StorageFormat to, std::span<std::byte> buffer);

double SumOfSquares(StorageFormat format, std::span<const std::byte> numbers);

}  // namespace cistern
