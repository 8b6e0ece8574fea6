// Writing to an 8-bit pool. kernels/kv_codes.h describes its numbers.
#pragma once

#include <span>

#include "kernels/views.h"

namespace cistern::cpu {

// Multiplies one row's queries and keys by the Hadamard matrix in place, and writes its keys and
// values to a slot of the pool.
void WriteCodes(std::span<float> qkv, const KvLayer& kv, BlockId block, int slot);

}  // namespace cistern::cpu
