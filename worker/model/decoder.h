#pragma once

#include <cstddef>
#include <span>

#include "common/model/model_spec.h"
#include "kernels/backend.h"
#include "worker/model/model_weights.h"

namespace cistern {

// The memory that a decoder computes in. ArenaLayout gives the sizes.
struct DecoderBuffers {
  std::span<std::byte> hidden;     // The residual stream.
  std::span<std::byte> operand;    // What the next matmul reads.
  std::span<std::byte> projected;  // What the last matmul wrote.
  std::span<std::byte> angles;     // An equal share for each RoPE.
  std::span<float> logits_tile;
  std::span<TokenId> pool_tokens;
  std::span<std::byte> kv_pool;  // An equal share for each layer.
  DType operand_dtype = DType::kF32;
  KvFormat kv_format = KvFormat::kF16;
};

// The forward pass, for every family and device. It never allocates, and trusts its arguments.
// Not thread-safe.
class Decoder {
 public:
  // The back end and the memory behind the views must outlive it.
  Decoder(ModelSpec spec, ModelWeights weights, const DecoderBuffers& buffers, Backend& backend);

  // Once, before the ranks connect.
  absl::Status Prepare();

  // Before the first step, and again whenever the ranks have connected anew.
  absl::Status WarmUp();

  // Runs a step's tokens through every layer, leaves their keys and values in the pool, and puts
  // the rows that it names through the head. Other rows never reach it.
  absl::Status Run(const StepViews& step);

 private:
  void Forward(const StepViews& step);

  // What follows the last attention. No keys or values come of it, so it can leave out the rows
  // that do not reach the head.
  bool CanDropUnsampledRows(const StepViews& step) const;
  void FinishSampledRows(const StepViews& step, ResidualDelta update, Tensor hidden);
  void FinishAllRows(const StepViews& step, const ResidualDelta& update, Tensor hidden);

  // The two halves of a layer. Each adds `update` to the residual stream, and returns what the next
  // is to add.
  ResidualDelta RunAttention(int index, Batch batch, const ResidualDelta& update, Tensor hidden);
  ResidualDelta RunMlp(int index, const ResidualDelta& update, Tensor hidden);

  Tensor RunLastMlpAndNorm(const ResidualDelta& update, Tensor hidden);
  void Sample(const StepViews& step, Tensor normed);
  Tensor Gather(Tensor x, std::span<const int> rows, std::span<std::byte> buffer);
  KvLayer KvOfLayer(int layer) const;
  AttentionRules RulesOfLayer(int layer) const;
  Tensor AnglesOfLayer(int layer, int rows) const;
  Tensor Angles(size_t rope, int rows) const;
  Tensor Operand(int rows, int cols) const;
  Tensor Projected(int rows, int cols) const;

  ModelSpec spec_;
  ModelWeights weights_;
  DecoderBuffers buffers_;
  Backend& backend_;
};

}  // namespace cistern
