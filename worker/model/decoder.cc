#include "worker/model/decoder.h"

#include <utility>

#include "common/check.h"
#include "common/model/memory/worker_memory.h"

namespace cistern {
namespace {

Tensor View(std::span<std::byte> buffer, DType dtype, int rows, int cols) {
  CISTERN_CHECK(int64_t{rows} * cols * BytesOf(dtype) <= std::ssize(buffer));
  return {.data = buffer.data(), .dtype = dtype, .rows = rows, .cols = cols};
}

// Gives each layer the same number of blocks, each of that layer's own size.
std::vector<KvLayer> SplitKvPool(const ModelSpec& spec, std::span<std::byte> pool, KvFormat format,
                                 const Backend& backend) {
  const int64_t num_blocks = std::ssize(pool) / KvBlockBytes(spec, format);
  std::vector<KvLayer> kv_layers;
  for (const LayerSpec& layer : spec.layers) {
    kv_layers.push_back({.data = pool.data(),
                         .format = backend.KvFormatFor(format, layer.mixer.head_size),
                         .num_kv_heads = layer.mixer.num_kv_heads,
                         .head_size = layer.mixer.head_size});
    pool = pool.subspan(num_blocks * KvBlockBytes(layer, format));
  }
  return kv_layers;
}

}  // namespace

Decoder::Decoder(ModelSpec spec, ModelWeights weights, const DecoderBuffers& buffers,
                 Backend& backend)
    : spec_(std::move(spec)),
      weights_(std::move(weights)),
      buffers_(buffers),
      kv_layers_(SplitKvPool(spec_, buffers.kv_pool, buffers.kv_format, backend)),
      backend_(backend) {}

absl::Status Decoder::Prepare() {
  return backend_.Prepare([this](const StepViews& views) { Forward(views); });
}

absl::Status Decoder::WarmUp() {
  return backend_.WarmUp([this](const StepViews& views) { Forward(views); });
}

absl::Status Decoder::Run(const StepViews& step) {
  return backend_.Run(step, [this](const StepViews& views) { Forward(views); });
}

void Decoder::Forward(const StepViews& step) {
  const int rows = static_cast<int>(step.tokens.size());
  const Tensor hidden = View(buffers_.hidden, DType::kF32, rows, spec_.hidden_size);

  backend_.Embed(weights_.embedding, step.tokens, spec_.embedding_scale, hidden);
  if (spec_.learned_positions) backend_.AddPositions(step.batch, weights_.positions, hidden);
  backend_.StoreTokens(step.batch, step.tokens, buffers_.pool_tokens);
  for (size_t rope = 0; rope < spec_.ropes.size(); ++rope) {
    backend_.RotaryAngles(step.batch, weights_.rope_frequencies[rope], spec_.ropes[rope].magnitude,
                          Angles(rope, rows));
  }
  const int last = spec_.num_layers() - 1;
  ResidualDelta delta;
  for (int layer = 0; layer < last; ++layer) {
    delta = RunAttention(layer, step.batch, delta, hidden);
    delta = RunMlp(layer, delta, hidden);
  }
  delta = RunAttention(last, step.batch, delta, hidden);
  if (CanDropUnsampledRows(step)) {
    FinishSampledRows(step, delta, hidden);
  } else {
    FinishAllRows(step, delta, hidden);
  }
}

bool Decoder::CanDropUnsampledRows(const StepViews& step) const {
  return step.scored_rows.empty() && step.sampled_rows.size() < step.tokens.size() &&
         step.sampled_rows.size() * spec_.hidden_size <= buffers_.logits_tile.size();
}

// The gathered rows are kept in the logits tile, which nothing else uses until after the final
// norm.
void Decoder::FinishSampledRows(const StepViews& step, ResidualDelta delta, Tensor hidden) {
  if (step.sampled_rows.empty()) return;
  hidden = Gather(hidden, step.sampled_rows, std::as_writable_bytes(buffers_.logits_tile));
  delta.values = Gather(delta.values, step.sampled_rows, buffers_.hidden);
  Sample(step, RunLastMlpAndNorm(delta, hidden));
}

void Decoder::FinishAllRows(const StepViews& step, const ResidualDelta& delta, Tensor hidden) {
  const Tensor normed = RunLastMlpAndNorm(delta, hidden);
  if (!step.scored_rows.empty()) {
    backend_.Score(Gather(normed, step.scored_rows, buffers_.projected), weights_.head,
                   step.score_requests, buffers_.logits_tile, step.scored);
  }
  if (!step.sampled_rows.empty()) {
    Sample(step, Gather(normed, step.sampled_rows, buffers_.projected));
  }
}

ResidualDelta Decoder::RunAttention(int index, Batch batch, const ResidualDelta& delta,
                                    Tensor hidden) {
  const AttentionSpec& attention = spec_.layers[index].mixer;
  const LayerWeights& weights = weights_.layers[index];
  const KvLayer& kv = kv_layers_[index];
  const Tensor normed = Operand(hidden.rows, spec_.hidden_size);
  const Tensor attended = Operand(hidden.rows, attention.query_size());

  backend_.AddAndNorm(delta, hidden, weights.attention_norm, normed);
  const Tensor qkv = Project(normed, weights.qkv);
  if (attention.head_norms) backend_.NormHeads(qkv, kv, weights.head_norms, spec_.norm_epsilon);
  backend_.RopeAndWriteKv(batch, AnglesOf(attention, hidden.rows), qkv, kv);
  backend_.Attention(batch, qkv, kv, RulesOf(attention), attended);
  const Tensor out = Project(attended, weights.attention_out);
  backend_.SumOverRanks(out);
  return {out, weights.attention_out_norm};
}

ResidualDelta Decoder::RunMlp(int index, const ResidualDelta& delta, Tensor hidden) {
  const MlpSpec& mlp = spec_.layers[index].feed_forward;
  const LayerWeights& weights = weights_.layers[index];
  const Tensor normed = Operand(hidden.rows, spec_.hidden_size);
  const Tensor activated = Operand(hidden.rows, mlp.intermediate_size);

  backend_.AddAndNorm(delta, hidden, weights.mlp_norm, normed);
  const Tensor gate_up = Project(normed, weights.gate_up);
  backend_.Activate(mlp.activation, gate_up, activated);
  const Tensor out = Project(activated, weights.down);
  backend_.SumOverRanks(out);
  return {out, weights.down_norm};
}

Tensor Decoder::Project(Tensor x, const Linear& linear) {
  const Tensor out =
      View(buffers_.projected, buffers_.activation_dtype, x.rows, linear.num_outputs());
  for (const Matrix& band : linear.bands) backend_.MatMul(x, band, linear.bias, out);
  return out;
}

Tensor Decoder::RunLastMlpAndNorm(const ResidualDelta& delta, Tensor hidden) {
  const Tensor normed = Operand(hidden.rows, spec_.hidden_size);
  backend_.AddAndNorm(RunMlp(spec_.num_layers() - 1, delta, hidden), hidden, weights_.final_norm,
                      normed);
  return normed;
}

void Decoder::Sample(const StepViews& step, Tensor normed) {
  backend_.Sample(normed, weights_.head, step.sample_requests, buffers_.pool_tokens,
                  buffers_.logits_tile, step.sampled);
}

Tensor Decoder::Gather(Tensor x, std::span<const int> rows, std::span<std::byte> buffer) {
  const Tensor gathered = View(buffer, x.dtype, static_cast<int>(rows.size()), x.cols);
  backend_.GatherRows(x, rows, gathered);
  return gathered;
}

AttentionRules Decoder::RulesOf(const AttentionSpec& attention) const {
  return {.scale = static_cast<float>(attention.scale),
          .window = attention.window,
          .slopes = weights_.alibi_slopes};
}

// Angles with no columns rotate nothing.
Tensor Decoder::AnglesOf(const AttentionSpec& attention, int rows) const {
  return attention.rope ? Angles(*attention.rope, rows) : Tensor{.rows = rows};
}

Tensor Decoder::Angles(size_t rope, int rows) const {
  const size_t share = buffers_.angles.size() / spec_.ropes.size();
  return View(buffers_.angles.subspan(rope * share, share), DType::kF32, rows,
              spec_.ropes[rope].size);
}

Tensor Decoder::Operand(int rows, int cols) const {
  return View(buffers_.operand, buffers_.activation_dtype, rows, cols);
}

}  // namespace cistern
