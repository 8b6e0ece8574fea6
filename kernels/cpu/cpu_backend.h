#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "common/capacity.h"
#include "kernels/backend.h"
#include "kernels/cpu/matmul/matrix_kernel.h"
#include "kernels/peers.h"

namespace cistern {

// A back end that runs each op in the capacity's arithmetic and on its number of threads, the
// caller's among them, with the best instructions that this CPU has, up to `best_unit` for
// integers.
//
// `scratch` is num_threads * ThreadScratchBytes(vocabulary) bytes, aligned to 64, and outlives the
// back end. Nothing is kept in it between ops, so its owner may discard its contents.
std::unique_ptr<Backend> MakeCpuBackend(const Capacity& capacity, std::span<std::byte> scratch,
                                        const Peers& peers = {},
                                        cpu::IntegerUnit best_unit = cpu::IntegerUnit::kAmx);

}  // namespace cistern
