#pragma once

#include <algorithm>
#include <cstdint>

#include "common/dtype.h"
#include "common/kv_format.h"
#include "common/quant_format.h"
#include "common/units.h"

namespace cistern {

// Tokens in one KV block.
inline constexpr int kBlockSize = 16;

constexpr int BlocksFor(int num_tokens) { return CeilDiv(num_tokens, kBlockSize); }

enum class DeviceKind : uint8_t { kCpu, kCuda };

// The type of the activations that a worker on a CPU multiplies. Sums are always f32.
enum class CpuArithmetic : uint8_t {
  kF32,
  kBf16,          // Matrices are kept in bf16 too.
  kBf16IfFaster,  // For a bf16 checkpoint. Only the worker knows what its CPU has.
  kInt8,          // For matrices of integer codes. All else is as with kBf16IfFaster.
};

// Settings that only a worker on a GPU uses.
struct CudaOptions {
  bool use_graphs = true;
  bool batch_invariant = false;
  int64_t library_bytes = 0;       // The GPU memory that cuBLAS, kernel code and graphs may take.
  int64_t host_library_bytes = 0;  // The host memory that they may take as they warm up.
  bool host_is_bounded = false;    // If not, exceeding host_library_bytes is only a warning.

  friend bool operator==(const CudaOptions&, const CudaOptions&) = default;
};

// The sizes that the memory plan chose. The scheduler never exceeds them and a worker checks them.
struct Capacity {
  int num_blocks = 0;
  int max_model_len = 0;           // Tokens in one sequence. Never more than the pool holds.
  int max_num_seqs = 0;            // Sequences in one step.
  int max_num_batched_tokens = 0;  // Tokens in one step.
  int num_threads = 1;
  DType activation_dtype = DType::kF32;  // Of what matmuls read and write. Always f32 on the CPU.
  KvFormat kv_format = KvFormat::kF16;
  int num_ranks = 1;
  DeviceKind device = DeviceKind::kCpu;
  CpuArithmetic cpu_arithmetic = CpuArithmetic::kF32;
  CudaOptions cuda;
  bool takes_masks = false;  // Whether a chunk may be masked.
  Quantization quantization = Quantization::kNone;

  // A sequence that has ended keeps its slot on the worker until its release is acknowledged. The
  // second half lets a full batch be replaced without waiting for that.
  int num_slots() const { return 2 * max_num_seqs; }

  // All of a sequence's tokens are sent to the worker with its first chunk, even the cached ones.
  // This bounds how many tokens one step sends in that way, and so the size of its message.
  int max_start_tokens() const { return std::max(max_model_len, 32768); }

  // The one test of whether a sequence can be run to its end.
  bool Fits(int64_t num_prompt_tokens, int64_t max_tokens) const {
    return max_tokens <= max_model_len - num_prompt_tokens;
  }

  friend bool operator==(const Capacity&, const Capacity&) = default;
};

}  // namespace cistern
