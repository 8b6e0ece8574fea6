#pragma once

#include <cstddef>
#include <span>

#include "common/dtype.h"

namespace cistern {

// `room` has four bytes for each number, and starts with them in type `from`. Leaves them at its
// start in another type: f32, which is exact, or one of 16 bits, to the nearest and ties to even.
void ConvertInPlace(DType from, DType to, std::span<std::byte> room);

// Of numbers in the given type.
double SumOfSquares(DType dtype, std::span<const std::byte> numbers);

}  // namespace cistern
