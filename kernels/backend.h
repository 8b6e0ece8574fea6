// The ops that the one decoder is written in. Each device implements them once.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>
#include <span>

#include "common/backend_report.h"
#include "common/status.h"
#include "kernels/communicator.h"
#include "kernels/views.h"

namespace cistern {

// Ops take views of the worker's arena, which the host may be unable to read, and the lists that
// Run passes to its callback. They never allocate, and wait for nothing but a step's masks. The
// caller has checked every index.
//
// The residual stream and the angles are f32; every other tensor has Capacity::activation_dtype,
// and starts at a multiple of kRegionAlignment.
//
// A batch-invariant back end, as the CPU's always is, gives a row the same bits whatever other rows
// come with it, however a sequence is cut into chunks, and on any number of threads.
//
// With several ranks, each must call the same ops in the same order. Embed, Score and Sample take
// the rank's share of a matrix over the vocabulary, and give every rank the whole result.
//
// One thread at a time may call a back end.
class Backend {
 public:
  // A callback that only calls ops. A back end may record the calls once and replay them.
  using Ops = absl::FunctionRef<void(const StepViews&)>;

  virtual ~Backend() = default;

  virtual BackendReport Describe() const = 0;

  // The format to keep keys and values in. The plan is made without knowing the worker's CPU, so a
  // back end may choose a faster format of the same size.
  virtual KvFormat KvFormatFor(KvFormat planned, int /*head_size*/) const { return planned; }

  // Null if there is one rank. It must be connected before WarmUp, which follows every Connect.
  virtual Communicator* communicator() = 0;

  // Host memory that the loader may read weights into, until WarmUp.
  virtual std::span<std::byte> LoadBuffer() = 0;

  // Runs each of the loader's tasks once, on as many host threads as the back end can spare.
  virtual void RunLoadTasks(int num_tasks, absl::FunctionRef<void(int task)> run) {
    for (int task = 0; task < num_tasks; ++task) run(task);
  }

  // These copy from the host to the arena. PackRows takes whole rows, in row-major order and in the
  // matrix's format, and stores them from `first_row` on. Quantised rows come as QuantRows.
  virtual absl::Status Store(std::span<const std::byte> bytes, std::byte* to) = 0;
  virtual absl::Status PackRows(std::span<const std::byte> rows, int first_row,
                                const Matrix& matrix) = 0;

  // Does the part of WarmUp that needs no other rank. Call it after loading the weights and before
  // the first Connect.
  virtual absl::Status Prepare(Ops /*ops*/) { return absl::OkStatus(); }

  // Does the one-time work that the first step of each size would otherwise do, and writes no KV.
  // Every later Run must be given the same ops.
  virtual absl::Status WarmUp(Ops ops) = 0;

  // Calls `ops` with the step as the device sees it, and returns with the results in `step`. The
  // lists may be padded, up to max_num_batched_tokens, with rows that affect no other row.
  // UNAVAILABLE means that a peer is lost. Any other error means that the device is lost, and every
  // later Run fails.
  virtual absl::Status Run(const StepViews& step, Ops ops) = 0;

  // out[i] = scale * row tokens[i] of the table, in the residual stream. A tied head is the same
  // Matrix.
  virtual void Embed(const Matrix& table, std::span<const TokenId> tokens, float scale,
                     Tensor out) = 0;

  // Adds to each row of the residual stream the table's row for its position.
  virtual void AddPositions(Batch batch, const Matrix& table, Tensor residual) = 0;

  // Writes each row's token to `pool_tokens`, at the index that SampleRow describes.
  virtual void StoreTokens(Batch batch, std::span<const TokenId> tokens,
                           std::span<TokenId> pool_tokens) = 0;

  // out[i] = x[rows[i]]. Both may be parts of the residual stream.
  virtual void GatherRows(Tensor x, std::span<const int> rows, Tensor out) = 0;

  // residual += update, and then out = norm(residual). The update's own norm has the same epsilon,
  // and may overwrite its values.
  virtual void AddAndNorm(const ResidualDelta& update, Tensor residual, const Norm& norm,
                          Tensor out) = 0;

  // out = x * transpose(weight) + bias. `bias` may be empty. If the weight is a band, `out` and
  // `bias` have all bands' columns, and the others are left as they are.
  virtual void MatMul(Tensor x, const Matrix& weight, std::span<const float> bias, Tensor out) = 0;

  // Replaces each rank's `x` by the sum of all of them.
  virtual void SumOverRanks(Tensor x) = 0;

  // out = activation(x). If `x` is twice as wide as `out`, it is gated: out = activation(left half)
  // * right half.
  virtual void Activate(Activation activation, Tensor x, Tensor out) = 0;

  // For each row, the cosines and then the sines of float(position) * frequencies[i], each times
  // `magnitude`.
  virtual void RotaryAngles(Batch batch, std::span<const float> frequencies, float magnitude,
                            Tensor out) = 0;

  // A row of `qkv` is its query heads, then its key heads, then its value heads. Puts each query
  // and each key through an RMS norm, in place. `scales` has the query norm's scale, and then the
  // key norm's.
  virtual void NormHeads(Tensor qkv, const KvLayer& kv, std::span<const float> scales,
                         float epsilon) = 0;

  // Rotates the first n = angles.cols elements of each query in place, pairing element i with
  // element i + n / 2, and writes the keys, rotated likewise, and the values to the pool. n may be
  // zero.
  virtual void RopeAndWriteKv(Batch batch, Tensor angles, Tensor qkv, const KvLayer& kv) = 0;

  // Causal attention of the queries in `qkv` over the pool, this step's tokens included. Nothing in
  // a slot past a row's own position, or before its window, can affect that row.
  virtual void Attention(Batch batch, Tensor qkv, const KvLayer& kv, const AttentionRules& rules,
                         Tensor out) = 0;

  // The logprob of each row's target under the logits x * transpose(head), which pass through
  // `tile` a part at a time. ArenaLayout gives the tile's size.
  virtual void Score(Tensor x, const Matrix& head, std::span<const ScoreRow> rows,
                     std::span<float> tile, std::span<RowLogprobs> out) = 0;

  // Draws a token for each row from the same logits. Its logprobs equal Score's to the bit on the
  // CPU, and on one batch-invariant GPU. A masked row draws as if the vocabulary had only the
  // tokens that its mask allows, but its logprobs are still over all tokens. In a step with masks,
  // this must be the last op, and take all the sampled rows.
  virtual void Sample(Tensor x, const Matrix& head, std::span<const SampleRow> rows,
                      std::span<const TokenId> pool_tokens, std::span<float> tile,
                      std::span<RowLogprobs> out) = 0;
};

}  // namespace cistern
