// What the memory plan and the CUDA back end agree on: the models it runs and the memory it needs.
#pragma once

#include <cstdint>

#include "common/capacity.h"
#include "common/model/checkpoint.h"
#include "common/model/memory/device_needs.h"
#include "common/model/region.h"

namespace cistern {

const DeviceNeeds& CudaNeeds();

// f16 if the activations fit it and the checkpoint's plain matrices are all stored so. Otherwise
// bf16, and also if every matrix is quantised: the type of scales says nothing about the model.
DType CudaDType(const ModelLayout& model);

// The driver maps device memory in pages of this size.
inline constexpr int64_t kCudaPageBytes = 2 * kMiB;

// Logits pass through their tile this many rows at a time. The head is read once for each tile.
int CudaLogitsTileRows(const Capacity& capacity);

// Tokens are drawn for this many rows at a time: one row for each multiprocessor, or so.
inline constexpr int kMaxCudaDrawRows = 128;
int CudaDrawRows(const Capacity& capacity);

// Attention may split a context into pieces that run in parallel. This bounds the pieces that the
// splitting adds to a step: this many for its decoding rows, and as many again for its prefills.
inline constexpr int kMaxExtraItems = 1024;

// The back end's scratch on the device. Nothing in it outlives a step.
struct CudaScratchLayout {
  Region workspace;  // Partial results of matmuls and of attention, and masks, in turn.
  Region step_inputs;
  Region step_outputs;
  Region scores;  // Logits after biases and penalties, of the rows that are drawn at once.

  int64_t size_bytes() const { return RoundUp(scores.end(), kRegionAlignment); }
};

CudaScratchLayout LayOutCudaScratch(const ModelSpec& spec, const Capacity& capacity);

// A model with quantised matrices has more scratch after that. A product keeps its inputs there if
// it reorders or rounds them, and then a slab of the matrix in 16 bits. Start-up's checks need the
// minimum.
int64_t CudaBandScratchBytes(const Band& band, const Capacity& capacity);
inline constexpr int64_t kMinCudaBandScratchBytes = kMiB;
int64_t CudaBandInputBytes(const QuantFormat& format, int cols, bool is_reordered, int max_rows);
int64_t CudaSlabBytes(int rows, int cols);

// Whether the codes are FP8, with one scale for each row. cuBLAS can multiply by those.
constexpr bool IsFp8ByRow(const QuantFormat& format, int cols) {
  return format.code == CodeType::kFp8 && format.span >= cols;
}

// What is sent to the GPU for one row of a step with masks, once they have arrived.
int64_t CudaMaskedRowBytes(int vocab_size);

// How many such rows go at once: no more than are drawn at once, or than fit the workspace.
int CudaMaskedDrawRows(const Capacity& capacity, int vocab_size);

// Pinned host memory. The weights are copied through it, and then each step's inputs, its outputs
// and its masks, which lie in that order.
int64_t CudaPinnedBytes(const ModelSpec& spec, const Capacity& capacity);

// The sizes of three types in kernels/cuda, which this folder cannot include. staging.cc asserts
// them.
inline constexpr int kRowPlaceBytes = 16;
inline constexpr int kCutRowBytes = 16;
inline constexpr int kAttentionItemBytes = 32;

}  // namespace cistern
