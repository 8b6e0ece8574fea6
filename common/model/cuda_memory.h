// What the memory plan and the CUDA back end agree on: the models it runs and the room it needs.
#pragma once

#include <cstdint>

#include "common/capacity.h"
#include "common/model/checkpoint.h"
#include "common/model/region.h"
#include "common/status.h"

namespace cistern {

// Fails, in a line that names the setting, if the kernels cannot run this shape.
absl::Status CheckCudaRuns(const ModelSpec& spec);

// f16 if every matrix is stored so and the activations fit it, and otherwise bf16.
DType CudaDType(const ModelLayout& model);

// The driver maps device memory in pages of this size.
inline constexpr int64_t kCudaPageBytes = 2 * kMiB;

// Logits pass through their tile this many rows at a time. The head is read once for each tile.
int CudaLogitsTileRows(const Capacity& capacity);

// Tokens are drawn for this many rows at a time: one row for each multiprocessor, or so.
int CudaDrawRows(const Capacity& capacity);

// A step cuts the contexts of its single rows into at most this many pieces more than one each, and
// likewise those of its longer chunks.
inline constexpr int kMaxExtraItems = 1024;

// The back end's scratch on the device. Nothing in it outlives a step.
struct CudaScratchLayout {
  Region workspace;  // Matmuls and attention take turns to keep partial results here.
  Region step_inputs;
  Region step_outputs;
  Region scores;  // Logits after biases and penalties, of the rows that are drawn at once.

  int64_t size_bytes() const { return scores.end(); }
};

CudaScratchLayout LayOutCudaScratch(const ModelSpec& spec, const Capacity& capacity);

// Pinned host memory. A step passes through it both ways, and before that the weights do.
int64_t CudaPinnedBytes(const CudaScratchLayout& scratch);

// The sizes of the back end's own types, which this folder cannot see. It asserts each of them.
inline constexpr int kRowPlaceBytes = 16;
inline constexpr int kCutRowBytes = 16;
inline constexpr int kAttentionItemBytes = 32;

}  // namespace cistern
