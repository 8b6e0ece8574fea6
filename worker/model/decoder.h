#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "common/model/model_spec.h"
#include "kernels/backend.h"
#include "worker/model/model_weights.h"

namespace cistern {

// The memory that a decoder computes in. ArenaLayout gives the sizes.
struct DecoderBuffers {
  std::span<std::byte> hidden;     // The residual stream.
  std::span<std::byte> operand;    // What the next matmul reads.
  std::span<std::byte> projected;  // What the last matmul wrote.
  std::span<std::byte> angles;     // Cosines and sines, in a part of equal size for each RoPE.
  std::span<float> logits_tile;
  std::span<TokenId> pool_tokens;
  std::span<std::byte> kv_pool;  // Each layer's blocks in turn.
  DType activation_dtype = DType::kF32;
  KvFormat kv_format = KvFormat::kF16;  // As planned: see Backend::KvFormatFor.
};

// The forward pass, for every family and device. It never allocates, and trusts its arguments.
// Not thread-safe.
class Decoder {
 public:
  // The back end and the memory behind the views must outlive it.
  Decoder(ModelSpec spec, ModelWeights weights, const DecoderBuffers& buffers, Backend& backend);

  int vocab_size() const { return spec_.vocab_size; }

  // Once, before the ranks connect.
  absl::Status Prepare();

  // Before the first step, and again whenever the ranks have connected anew.
  absl::Status WarmUp();

  // Runs a step's tokens through every layer, and leaves their keys and values in the pool. Only
  // the rows that the step scores or samples go through the output head.
  absl::Status Run(const StepViews& step);

 private:
  void Forward(const StepViews& step);

  // These run what follows the last layer's attention. That part produces no keys or values, so it
  // can skip the rows that do not reach the output head.
  bool CanDropUnsampledRows(const StepViews& step) const;
  void FinishSampledRows(const StepViews& step, ResidualDelta delta, Tensor hidden);
  void FinishAllRows(const StepViews& step, const ResidualDelta& delta, Tensor hidden);

  // The two halves of a layer. Each first adds `delta`, the previous half's output, to the residual
  // stream, and returns its own output for the next half to add.
  ResidualDelta RunAttention(int index, Batch batch, const ResidualDelta& delta, Tensor hidden);
  ResidualDelta RunMlp(int index, const ResidualDelta& delta, Tensor hidden);

  // Applies a linear map to each row of `x`. Every projection of every layer goes through here. The
  // result is in the `projected` buffer, so it lasts until the next call.
  Tensor Project(Tensor x, const Linear& linear);

  Tensor RunLastMlpAndNorm(const ResidualDelta& delta, Tensor hidden);
  void Sample(const StepViews& step, Tensor normed);
  Tensor Gather(Tensor x, std::span<const int> rows, std::span<std::byte> buffer);
  AttentionRules RulesOf(const AttentionSpec& attention) const;
  Tensor AnglesOf(const AttentionSpec& attention, int rows) const;
  Tensor Angles(size_t rope, int rows) const;
  Tensor Operand(int rows, int cols) const;

  ModelSpec spec_;
  ModelWeights weights_;
  DecoderBuffers buffers_;
  std::vector<KvLayer> kv_layers_;  // Each layer's part of the pool.
  Backend& backend_;
};

}  // namespace cistern
