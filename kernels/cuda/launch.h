// Launches the kernels. Each function does what Backend says of the op with its name, for as many
// rows as `out` has. The caller checks cudaGetLastError.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "kernels/cuda/batch_plan.h"
#include "kernels/cuda/columns.h"
#include "kernels/peers.h"

namespace cistern::cuda {

// rows.cu
// Gives zeros for a token that is not `own`.
void Embed(cudaStream_t stream, const Matrix& table, TokenRange own, const TokenId* tokens,
           float scale, Tensor out);
void GatherRows(cudaStream_t stream, Tensor x, const int* rows, Tensor out);
// `bias` has all of out.whole's columns.
void AddBias(cudaStream_t stream, const float* bias, Columns out);
void ScaleColumns(cudaStream_t stream, const float* factors, Tensor logits);
void Activate(cudaStream_t stream, Activation activation, Tensor x, Tensor out);

// few_rows.cu. `bias` may be null. The types are as in MatMuls::Run.
inline constexpr int kMaxFewRows = 16;
void MatMulOfFewRows(cudaStream_t stream, Tensor x, Tensor weight, const float* bias, Tensor out);

// norms.cu
void AddAndNorm(cudaStream_t stream, const ResidualDelta& update, Tensor residual, const Norm& norm,
                Tensor out);
void NormHeads(cudaStream_t stream, Tensor qkv, const KvLayer& kv, const float* scales,
               float epsilon);

// positions.cu
void StoreTokens(cudaStream_t stream, const RowPlace* places, std::span<const TokenId> tokens,
                 TokenId* pool_tokens);
void AddPositions(cudaStream_t stream, const RowPlace* places, const Matrix& table, Tensor out);
void RotaryAngles(cudaStream_t stream, const RowPlace* places, const float* frequencies,
                  float magnitude, Tensor out);
void RopeAndWriteKv(cudaStream_t stream, const RowPlace* places, Tensor angles, Tensor qkv,
                    const KvLayer& kv);

// A tile of f32 logits. Its rows are padded to a multiple of kMatrixRowAlignment.
struct Logits {
  Tensor tile;
  int vocab_size = 0;
};

// sampling.cu
void Score(cudaStream_t stream, const Logits& logits, const ScoreRow* rows, RowLogprobs* out);
// `scratch` has the tile's shape, and may hold anything. `masks` is null, or has one for each row,
// which may be null too. A mask must allow some token that its row does not ban.
void Sample(cudaStream_t stream, const Logits& logits, const SampleRow* rows,
            const uint32_t* const* masks, const TokenId* pool_tokens, float* scratch,
            RowLogprobs* out);

// One rank's contribution to a row's logprobs.
struct PartialScore {
  bool finite;
  float max_logit;
  float sum;                          // Of e^(logit - max_logit).
  float target_logit;                 // Zero if the target is another rank's.
  TokenLogprob top[kMaxTopLogprobs];  // With logits for logprobs, padded with minus infinity.
};

// ranks.cu. The logits are those of the tokens from `first_token`.
void ScorePart(cudaStream_t stream, const Logits& logits, TokenId first_token, const ScoreRow* rows,
               PartialScore* out);

// These take an equal part from each rank in turn.
void MergeScores(cudaStream_t stream, const PartialScore* parts, int num_ranks,
                 const ScoreRow* rows, std::span<RowLogprobs> out);
void JoinLogits(cudaStream_t stream, const float* parts, int cols_each, Tensor out);
void SumParts(cudaStream_t stream, const std::byte* parts, int num_ranks, Tensor out);

}  // namespace cistern::cuda
