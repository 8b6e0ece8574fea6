#include "common/model/cuda_memory.h"

#include <algorithm>
#include <array>

#include "common/model/buffer_sizes.h"
#include "common/model/worker_memory.h"
#include "common/sampling_params.h"

namespace cistern {
namespace {

constexpr std::array kHeadSizes = {64, 96, 128, 256};
constexpr int kNumbersPerLoad = 8;
constexpr int kMaxVocabSize = 1 << 23;  // Sampling packs an id into this many bits.

constexpr int64_t kWorkspaceBytes = 32 * kMiB;  // What cuBLAS asks for on Hopper.
constexpr int64_t kMinPinnedBytes = 8 * kMiB;

int64_t StepInputBytes(const Capacity& capacity) {
  constexpr int64_t kMaxAlignmentGaps = 256;
  constexpr int64_t kRowBytes = sizeof(TokenId) + kRowPlaceBytes + kAttentionItemBytes +
                                kCutRowBytes + (2 * sizeof(int)) + kScoreRowBytes + kSampleRowBytes;
  // Its block table goes with its rows, and again with its draw if that has penalties.
  const int64_t sequence_bytes =
      (2 * int64_t{sizeof(BlockId)} * BlocksFor(capacity.max_model_len)) +
      int64_t{(kMaxLogitBiases * sizeof(LogitBias)) + (kMaxStopTokens * sizeof(TokenId))};
  return (capacity.max_num_batched_tokens * kRowBytes) + (capacity.max_num_seqs * sequence_bytes) +
         (int64_t{2} * kMaxExtraItems * kAttentionItemBytes) + kMaxAlignmentGaps;
}

}  // namespace

absl::Status CheckCudaRuns(const ModelSpec& spec) {
  if (std::ranges::count(kHeadSizes, spec.head_size) == 0) {
    return Invalid("the CUDA kernels take heads of 64, 96, 128 or 256, and this model's are of {}",
                   spec.head_size);
  }
  if (spec.hidden_size % kNumbersPerLoad != 0 || spec.intermediate_size % kNumbersPerLoad != 0) {
    return Invalid(
        "the CUDA kernels need hidden_size and intermediate_size to be multiples of {}, and this "
        "model's are {} and {}",
        kNumbersPerLoad, spec.hidden_size, spec.intermediate_size);
  }
  for (const RopeSpec& rope : spec.ropes) {
    if (rope.size % (2 * kNumbersPerLoad) == 0) continue;
    return Invalid(
        "the CUDA kernels turn a multiple of {} of a head's elements, and this model's "
        "partial_rotary_factor leaves {}",
        2 * kNumbersPerLoad, rope.size);
  }
  if (spec.vocab_size > kMaxVocabSize) {
    return Invalid("the CUDA kernels take a vocab_size of up to {}, and this model's is {}",
                   kMaxVocabSize, spec.vocab_size);
  }
  return absl::OkStatus();
}

DType CudaDType(const ModelLayout& model) {
  if (model.spec.overflows_f16) return DType::kBf16;
  return AllMatricesAre(StorageFormat::kF16, model) ? DType::kF16 : DType::kBf16;
}

int CudaLogitsTileRows(const Capacity& capacity) {
  // Several ranks also need room to gather a tile.
  return std::min(capacity.num_ranks == 1 ? 256 : 128, capacity.max_num_batched_tokens);
}

int CudaDrawRows(const Capacity& capacity) { return std::min(128, CudaLogitsTileRows(capacity)); }

CudaScratchLayout LayOutCudaScratch(const ModelSpec& spec, const Capacity& capacity) {
  RegionCursor cursor;
  return {
      .workspace = cursor.Take(kWorkspaceBytes),
      .step_inputs = cursor.Take(StepInputBytes(capacity)),
      .step_outputs = cursor.Take(int64_t{2} * capacity.max_num_batched_tokens, kRowLogprobsBytes),
      .scores =
          cursor.Take(LogitsTileFloats(spec.vocab_size, CudaDrawRows(capacity)), sizeof(float))};
}

int64_t CudaPinnedBytes(const CudaScratchLayout& scratch) {
  return std::max(kMinPinnedBytes, scratch.step_outputs.end() - scratch.step_inputs.offset);
}

}  // namespace cistern
