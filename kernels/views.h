// What ops work on. None of these owns the memory that it points to.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "common/dtype.h"
#include "common/ids.h"
#include "common/kv_format.h"
#include "common/model/layer_kinds.h"
#include "common/quant_row.h"
#include "common/sampling_params.h"
#include "common/step_rows.h"
#include "common/storage_format.h"

namespace cistern {

// Activations, one row for each token.
struct Tensor {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int rows = 0;
  int cols = 0;

  Tensor Rows(int first, int count) const {
    return {data + (ptrdiff_t{first} * cols * BytesOf(dtype)), dtype, count, cols};
  }
};

// A [rows, cols] weight matrix, one row for each output, in an order that only the back end knows.
// It takes PackedMatrixBytes(), from common/model/buffer_sizes.h, and starts as zeros.
struct Matrix {
  std::byte* data = nullptr;
  StorageFormat format = StorageFormat::kBf16;
  int rows = 0;
  int cols = 0;

  // If this is one rank's shard of a vocabulary matrix, the number of rows in all shards. Otherwise
  // zero.
  int whole_rows = 0;

  // A head may have a factor for each row, padding included, which multiplies that token's logit.
  const float* row_factors = nullptr;

  QuantFormat quant;  // If the format is kQuantized.

  // A quantised matrix that only MatMul takes may have its columns in another order than its
  // inputs, and more of them. Then this has the input that each column multiplies, or -1 for none.
  const int* input_order = nullptr;

  // If this is one band of a fused matrix, the column of MatMul's `out` that its first row gives.
  int first_output = 0;
};

// The size of one of the rows that Backend::PackRows takes.
constexpr int64_t UnpackedRowBytes(const Matrix& matrix) {
  return matrix.format == StorageFormat::kQuantized ? UnpackedRowBytes(matrix.quant, matrix.cols)
                                                    : BytesOf(matrix.format, matrix.cols);
}

struct Norm {
  NormKind kind = NormKind::kRms;
  float epsilon = 0;
  std::span<const float> scale;
  std::span<const float> shift;  // For kLayer alone.
};

// What attention or an MLP adds to the residual stream. If `values.data` is null, nothing is added.
struct ResidualDelta {
  Tensor values;
  std::span<const float> norm_scale;  // If there is one, the values pass through an RMS norm first.
};

// A query's score for a key is their product times `scale`, minus its head's slope times the
// distance between them.
struct AttentionRules {
  constexpr int FirstVisible(int position) const { return std::max(0, position + 1 - window); }

  float scale = 1;
  int window = kWholeContext;     // How many tokens a query sees, its own included.
  std::span<const float> slopes;  // ALiBi's, one for each query head. Empty if there are none.
};

// One layer's keys and values. Blocks follow one another, each of 2 * num_kv_heads * kBlockSize
// times HeadBytes(). The order inside a block is the back end's own.
struct KvLayer {
  std::byte* data = nullptr;
  KvFormat format = KvFormat::kF16;
  int num_kv_heads = 0;
  int head_size = 0;  // On the CPU, any even number up to kMaxHeadSize.
};

inline constexpr int kMaxHeadSize = 512;

struct RowMasks;

// All that differs from one step to the next.
struct StepViews {
  Batch batch;
  std::span<const TokenId> tokens;  // One for each row.

  // Which rows go through the head, the request for each, and where its result goes.
  std::span<const int> scored_rows;
  std::span<const ScoreRow> score_requests;
  std::span<RowLogprobs> scored;

  std::span<const int> sampled_rows;
  std::span<const SampleRow> sample_requests;
  std::span<RowLogprobs> sampled;

  // Null unless a sampled row is masked. It is for the back end's Run, and ops need not pass it on.
  const RowMasks* masks = nullptr;
};

}  // namespace cistern
