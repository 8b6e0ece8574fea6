#include "common/model/memory/cuda_needs.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "common/model/buffer_sizes.h"
#include "common/model/memory/bands.h"
#include "common/sampling_params.h"
#include "common/step_rows.h"
#include "common/token_mask.h"

namespace cistern {
namespace {

constexpr std::array kHeadSizes = {64, 96, 128, 256};
constexpr int kNumbersPerLoad = 8;
constexpr int kMaxVocabSize = 1 << 23;  // Sampling packs an id into this many bits.

constexpr int64_t kWorkspaceBytes = 32 * kMiB;  // What cuBLAS asks for on Hopper.
constexpr int64_t kMinPinnedBytes = 8 * kMiB;

// Even of a wide matrix this holds some 2,000 rows, which gives every multiprocessor work.
constexpr int64_t kMaxSlabBytes = 64 * kMiB;

int64_t StepInputBytes(const Capacity& capacity) {
  constexpr int64_t kMaxAlignmentGaps = 256;
  constexpr int64_t kRowBytes = sizeof(TokenId) + kRowPlaceBytes + kAttentionItemBytes +
                                kCutRowBytes + (2 * sizeof(int)) + sizeof(ScoreRow) +
                                sizeof(SampleRow);
  // A sequence's block table is sent with its rows, and again for sampling if it has penalties.
  const int64_t sequence_bytes =
      (2 * int64_t{sizeof(BlockId)} * BlocksFor(capacity.max_model_len)) +
      int64_t{(kMaxLogitBiases * sizeof(LogitBias)) + (kMaxStopTokens * sizeof(TokenId))};
  return (capacity.max_num_batched_tokens * kRowBytes) + (capacity.max_num_seqs * sequence_bytes) +
         (int64_t{2} * kMaxExtraItems * kAttentionItemBytes) + kMaxAlignmentGaps;
}

absl::Status CheckLayer(const LayerSpec& layer, const ModelSpec& spec) {
  const auto& [attention, mlp] = layer;
  if (std::ranges::count(kHeadSizes, attention.head_size) == 0) {
    return Invalid("the CUDA kernels take heads of 64, 96, 128 or 256, and this model's are of {}",
                   attention.head_size);
  }
  if (spec.hidden_size % kNumbersPerLoad != 0 || mlp.intermediate_size % kNumbersPerLoad != 0) {
    return Invalid(
        "the CUDA kernels need hidden_size and intermediate_size to be multiples of {}, and this "
        "model's are {} and {}",
        kNumbersPerLoad, spec.hidden_size, mlp.intermediate_size);
  }
  // The back end divides attention's work once a step, by the first layer's heads.
  const AttentionSpec& first = spec.layers.front().mixer;
  if (attention.num_heads != first.num_heads || attention.num_kv_heads != first.num_kv_heads ||
      attention.head_size != first.head_size) {
    return Invalid("the CUDA kernels need every layer to have the same heads");
  }
  return absl::OkStatus();
}

class Cuda final : public DeviceNeeds {
 public:
  absl::Status CheckRuns(const ModelSpec& spec) const override {
    for (const LayerSpec& layer : spec.layers) RETURN_IF_ERROR(CheckLayer(layer, spec));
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

  bool RunsTypes(const ModelSpec& spec, const Capacity& capacity) const override {
    const DType dtype = capacity.activation_dtype;
    return (dtype == DType::kBf16 || (dtype == DType::kF16 && !spec.overflows_f16)) &&
           (capacity.kv_format == KvFormatOf(dtype) || capacity.kv_format == KvFormat::kInt8 ||
            capacity.kv_format == KvFormat::kFp8);
  }

  StorageFormat MatrixFormat(StorageFormat stored, const Capacity& capacity) const override {
    switch (stored) {
      case StorageFormat::kBf16:
      case StorageFormat::kF16:
      case StorageFormat::kF32:
        return StorageFormatOf(capacity.activation_dtype);
      case StorageFormat::kQuantized:
        return stored;
    }
    std::abort();
  }

  bool ArenaIsOnHost() const override { return false; }

  int64_t PageBytes() const override { return kCudaPageBytes; }

  int LogitsTileRows(const Capacity& capacity) const override {
    return CudaLogitsTileRows(capacity);
  }

  int64_t ScratchBytes(const ModelSpec& spec, const Capacity& capacity) const override {
    return LayOutCudaScratch(spec, capacity).size_bytes();
  }

  int64_t BandScratchBytes(const Band& band, const Capacity& capacity) const override {
    return CudaBandScratchBytes(band, capacity);
  }

  int64_t PinnedBytes(const ModelSpec& spec, const Capacity& capacity) const override {
    return CudaPinnedBytes(spec, capacity);
  }
};

}  // namespace

const DeviceNeeds& CudaNeeds() {
  static constexpr Cuda kNeeds;
  return kNeeds;
}

DType CudaDType(const ModelLayout& model) {
  if (model.spec.overflows_f16) return DType::kBf16;
  bool has_f16 = false;
  for (const Weight& weight : model.weights) {
    if (weight.kind != WeightKind::kMatrix) continue;
    for (const WeightPart& part : weight.parts) {
      const StorageFormat format =
          weight.format == StorageFormat::kQuantized ? part.format : weight.format;
      if (format != StorageFormat::kF16 && format != StorageFormat::kQuantized) return DType::kBf16;
      has_f16 |= format == StorageFormat::kF16;
    }
  }
  return has_f16 ? DType::kF16 : DType::kBf16;
}

int CudaLogitsTileRows(const Capacity& capacity) {
  // Several ranks also need a buffer to gather the tile in, so their tile is smaller.
  return std::min(capacity.num_ranks == 1 ? 256 : 128, capacity.max_num_batched_tokens);
}

int CudaDrawRows(const Capacity& capacity) {
  return std::min(kMaxCudaDrawRows, CudaLogitsTileRows(capacity));
}

CudaScratchLayout LayOutCudaScratch(const ModelSpec& spec, const Capacity& capacity) {
  RegionCursor cursor;
  return {.workspace = cursor.Take(kWorkspaceBytes),
          .step_inputs = cursor.Take(StepInputBytes(capacity)),
          .step_outputs =
              cursor.Take(int64_t{2} * capacity.max_num_batched_tokens, sizeof(RowLogprobs)),
          .scores = cursor.Take(LogitsTileFloats(spec.vocab_size, CudaDrawRows(capacity)),
                                sizeof(float))};
}

int64_t CudaBandScratchBytes(const Band& band, const Capacity& capacity) {
  if (band.format != StorageFormat::kQuantized) return 0;
  const int64_t input_bytes = CudaBandInputBytes(band.quant, band.cols, band.input_order.bytes > 0,
                                                 capacity.max_num_batched_tokens);
  return std::max(kMinCudaBandScratchBytes, input_bytes + CudaSlabBytes(band.rows, band.cols));
}

int64_t CudaBandInputBytes(const QuantFormat& format, int cols, bool is_reordered, int max_rows) {
  RegionCursor cursor;
  if (is_reordered) {
    cursor.Take(max_rows, BytesOf(StorageFormat::kF16, cols));
  } else if (IsFp8ByRow(format, cols)) {
    cursor.Take(max_rows, cols);
    cursor.Take(max_rows, sizeof(float));
  }
  return cursor.offset();
}

int64_t CudaSlabBytes(int rows, int cols) {
  const auto bytes_of = [cols](int count) {
    return PackedMatrixBytes(count, cols, StorageFormat::kF16);
  };
  return std::max(bytes_of(1), std::min(bytes_of(rows), kMaxSlabBytes));
}

int64_t CudaMaskedRowBytes(int vocab_size) {
  const int64_t mask_bytes = MaskWordsFor(vocab_size) * int64_t{sizeof(uint32_t)};
  return RoundUp<int64_t>(mask_bytes, alignof(SampleRow)) +
         int64_t{sizeof(SampleRow) + sizeof(void*)};
}

int CudaMaskedDrawRows(const Capacity& capacity, int vocab_size) {
  const auto fit = static_cast<int>(kWorkspaceBytes / CudaMaskedRowBytes(vocab_size));
  return std::min(CudaDrawRows(capacity), fit);
}

int64_t CudaPinnedBytes(const ModelSpec& spec, const Capacity& capacity) {
  const CudaScratchLayout scratch = LayOutCudaScratch(spec, capacity);
  const int64_t masks =
      capacity.takes_masks ? capacity.max_num_seqs * CudaMaskedRowBytes(spec.vocab_size) : 0;
  return std::max(kMinPinnedBytes, scratch.step_outputs.end() - scratch.step_inputs.offset + masks);
}

}  // namespace cistern
