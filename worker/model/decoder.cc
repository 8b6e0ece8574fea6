#include "worker/model/decoder.h"

#include <utility>

#include "common/check.h"

namespace cistern {
namespace {

Tensor View(std::span<std::byte> buffer, DType dtype, int rows, int cols) {
  CISTERN_CHECK(int64_t{rows} * cols * BytesOf(dtype) <= std::ssize(buffer));
  return {.data = buffer.data(), .dtype = dtype, .rows = rows, .cols = cols};
}

}  // namespace

Decoder::Decoder(ModelSpec spec, ModelWeights weights, const DecoderBuffers& buffers,
                 Backend& backend)
    : spec_(std::move(spec)), weights_(std::move(weights)), buffers_(buffers), backend_(backend) {}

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
  const int last = spec_.num_layers - 1;
  ResidualDelta update;
  for (int layer = 0; layer < last; ++layer) {
    update = RunAttention(layer, step.batch, update, hidden);
    update = RunMlp(layer, update, hidden);
  }
  update = RunAttention(last, step.batch, update, hidden);
  if (CanDropUnsampledRows(step)) {
    FinishSampledRows(step, update, hidden);
  } else {
    FinishAllRows(step, update, hidden);
  }
}

bool Decoder::CanDropUnsampledRows(const StepViews& step) const {
  return step.scored_rows.empty() && step.sampled_rows.size() < step.tokens.size() &&
         step.sampled_rows.size() * spec_.hidden_size <= buffers_.logits_tile.size();
}

// The rows wait in the logits tile, which is idle until they are normed.
void Decoder::FinishSampledRows(const StepViews& step, ResidualDelta update, Tensor hidden) {
  if (step.sampled_rows.empty()) return;
  hidden = Gather(hidden, step.sampled_rows, std::as_writable_bytes(buffers_.logits_tile));
  update.values = Gather(update.values, step.sampled_rows, buffers_.hidden);
  Sample(step, RunLastMlpAndNorm(update, hidden));
}

void Decoder::FinishAllRows(const StepViews& step, const ResidualDelta& update, Tensor hidden) {
  const Tensor normed = RunLastMlpAndNorm(update, hidden);
  if (!step.scored_rows.empty()) {
    backend_.Score(Gather(normed, step.scored_rows, buffers_.projected), weights_.head,
                   step.score_requests, buffers_.logits_tile, step.scored);
  }
  if (!step.sampled_rows.empty()) {
    Sample(step, Gather(normed, step.sampled_rows, buffers_.projected));
  }
}

ResidualDelta Decoder::RunAttention(int index, Batch batch, const ResidualDelta& update,
                                    Tensor hidden) {
  const LayerWeights& layer = weights_.layers[index];
  const KvLayer kv = KvOfLayer(index);
  const Tensor normed = Operand(hidden.rows, spec_.hidden_size);
  const Tensor qkv = Projected(hidden.rows, spec_.qkv_size());
  const Tensor attended = Operand(hidden.rows, spec_.query_size());
  const Tensor out = Projected(hidden.rows, spec_.hidden_size);

  backend_.AddAndNorm(update, hidden, layer.attention_norm, normed);
  backend_.MatMul(normed, layer.qkv.matrix, layer.qkv.bias, qkv);
  if (spec_.head_norms) backend_.NormHeads(qkv, kv, layer.head_norms, spec_.norm_epsilon);
  backend_.RopeAndWriteKv(batch, AnglesOfLayer(index, hidden.rows), qkv, kv);
  backend_.Attention(batch, qkv, kv, RulesOfLayer(index), attended);
  backend_.MatMul(attended, layer.attention_out.matrix, layer.attention_out.bias, out);
  backend_.SumOverRanks(out);
  return {out, layer.attention_out_norm};
}

ResidualDelta Decoder::RunMlp(int index, const ResidualDelta& update, Tensor hidden) {
  const LayerWeights& layer = weights_.layers[index];
  const Tensor normed = Operand(hidden.rows, spec_.hidden_size);
  const Tensor gate_up = Projected(hidden.rows, spec_.gate_up_size());
  const Tensor activated = Operand(hidden.rows, spec_.intermediate_size);
  const Tensor out = Projected(hidden.rows, spec_.hidden_size);

  backend_.AddAndNorm(update, hidden, layer.mlp_norm, normed);
  backend_.MatMul(normed, layer.gate_up.matrix, layer.gate_up.bias, gate_up);
  backend_.Activate(spec_.activation, gate_up, activated);
  backend_.MatMul(activated, layer.down.matrix, layer.down.bias, out);
  backend_.SumOverRanks(out);
  return {out, layer.down_norm};
}

Tensor Decoder::RunLastMlpAndNorm(const ResidualDelta& update, Tensor hidden) {
  const Tensor normed = Operand(hidden.rows, spec_.hidden_size);
  backend_.AddAndNorm(RunMlp(spec_.num_layers - 1, update, hidden), hidden, weights_.final_norm,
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

KvLayer Decoder::KvOfLayer(int layer) const {
  const size_t layer_bytes = buffers_.kv_pool.size() / spec_.num_layers;
  return {.data = &buffers_.kv_pool[layer * layer_bytes],
          .format = buffers_.kv_format,
          .num_kv_heads = spec_.num_kv_heads,
          .head_size = spec_.head_size};
}

AttentionRules Decoder::RulesOfLayer(int layer) const {
  const double scale = spec_.attention_scale / (spec_.scale_by_depth ? layer + 1 : 1);
  return {.scale = static_cast<float>(scale),
          .window = spec_.WindowOf(layer),
          .slopes = weights_.alibi_slopes};
}

Tensor Decoder::AnglesOfLayer(int layer, int rows) const {
  if (spec_.ropes.empty()) return {.rows = rows};
  return Angles(spec_.WindowOf(layer) == kWholeContext ? 0 : spec_.ropes.size() - 1, rows);
}

Tensor Decoder::Angles(size_t rope, int rows) const {
  const size_t share = buffers_.angles.size() / spec_.ropes.size();
  return View(buffers_.angles.subspan(rope * share, share), DType::kF32, rows,
              spec_.ropes[rope].size);
}

Tensor Decoder::Operand(int rows, int cols) const {
  return View(buffers_.operand, buffers_.operand_dtype, rows, cols);
}

Tensor Decoder::Projected(int rows, int cols) const {
  return View(buffers_.projected, buffers_.operand_dtype, rows, cols);
}

}  // namespace cistern
