// No family yet has layers of different sizes, so these tests make such a model by hand.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "common/model/memory/worker_memory.h"
#include "common/model/shard.h"
#include "tests/worker/test_worker.h"
#include "worker/model/decoder.h"
#include "worker/model/weight_loader.h"
#include "worker/service/cpu_device.h"

namespace cistern {
namespace {

using ::testing::ElementsAre;

// The logprobs of a prompt that is run in two chunks, so that the second reads the KV pool.
std::vector<float> ScoresOf(const ModelLayout& model) {
  Capacity capacity = kTestCapacity;
  capacity.num_blocks = 2;
  capacity.max_num_batched_tokens = kBlockSize;
  const ArenaLayout layout = LayOutArena(model, capacity);
  const auto arena = MakeHostArena(layout.releasable).value();
  const std::span<std::byte> bytes = arena->bytes();
  const auto backend = MakeCpuBackend(capacity, layout.backend_scratch.In(bytes));
  Decoder decoder(model.spec, LoadWeights(model, capacity, bytes, *backend).value(),
                  {.hidden = layout.hidden.In(bytes),
                   .operand = layout.operand.In(bytes),
                   .projected = layout.projected.In(bytes),
                   .angles = layout.angles.In(bytes),
                   .logits_tile = layout.logits_tile.In<float>(bytes),
                   .pool_tokens = layout.pool_tokens.In<TokenId>(bytes),
                   .kv_pool = layout.kv_pool.In(bytes)},
                  *backend);

  const BlockId blocks[] = {BlockId(1), BlockId(0)};
  const int rows[] = {kBlockSize - 1};
  const ScoreRow requests[] = {{.target = 7}};
  std::vector<float> scores;
  for (const int chunk : {0, 1}) {
    const BatchSequence batch[] = {
        {.num_rows = kBlockSize, .position = chunk * kBlockSize, .block_table = blocks}};
    RowLogprobs scored[1];
    EXPECT_TRUE(decoder
                    .Run({.batch = batch,
                          .tokens = Prompt(kBlockSize, chunk),
                          .scored_rows = rows,
                          .score_requests = requests,
                          .scored = scored})
                    .ok());
    scores.push_back(scored[0].chosen.logprob);
  }
  return scores;
}

// Gives one layer only the first half of its heads and MLP columns, which is what rank 0 of 2 has.
ModelLayout WithHalfOfLayer(ModelLayout model, int layer) {
  const ModelLayout half = ShardOf(model, 0, 2).value();
  model.spec.layers[layer] = half.spec.layers[layer];
  for (size_t i = 0; i < model.weights.size(); ++i) {
    const bool in_layer =
        model.weights[i].parts[0].name.starts_with(fmt::format("model.layers.{}.", layer));
    if (in_layer) model.weights[i] = half.weights[i];
  }
  return model;
}

void ZeroSecondHalfOfColumns(TestTensor& matrix) {
  const size_t cols = matrix.shape[1];
  for (size_t i = 0; i < matrix.values.size(); ++i) {
    if (i % cols >= cols / 2) matrix.values[i] = 0;
  }
}

TEST(UnlikeLayersTest, NarrowLayerComputesWhatAWideOnePaddedWithZerosDoes) {
  for (const int layer : {0, 1}) {
    TestCheckpoint checkpoint = MakeCheckpoint({.intermediate_size = 128});
    for (const char* module : {"self_attn.o_proj", "mlp.down_proj"}) {
      ZeroSecondHalfOfColumns(
          checkpoint.tensors.at(fmt::format("model.layers.{}.{}.weight", layer, module)));
    }
    const TempDir dir;
    checkpoint.Write(dir.path());
    const ModelLayout padded = InspectModel(dir.path()).value();
    EXPECT_THAT(ScoresOf(WithHalfOfLayer(padded, layer)),
                testing::Pointwise(testing::FloatNear(1e-5F), ScoresOf(padded)));
  }
}

TEST(UnlikeLayersTest, EachLayerIsListedSplitAndCountedByItsOwnSizes) {
  ModelLayout model{.spec = {.vocab_size = 64, .hidden_size = 16}};
  model.spec.layers = {{.mixer = {.num_heads = 2, .num_kv_heads = 2, .head_size = 4},
                        .feed_forward = {.intermediate_size = 64}},
                       {.mixer = {.num_heads = 8, .num_kv_heads = 4, .head_size = 6},
                        .feed_forward = {.intermediate_size = 192, .gated = false}}};
  model.weights = ListWeights(model.spec, {});
  const ModelLayout shard = ShardOf(model, 1, 2).value();

  std::vector<std::string> shapes;
  for (const Weight& weight : shard.weights) {
    if (weight.kind == WeightKind::kMatrix)
      shapes.push_back(fmt::format("{}x{}", weight.rows, weight.cols));
  }
  EXPECT_THAT(shapes, ElementsAre("32x16", "32x16",                   // The embedding and the head.
                                  "12x16", "16x4", "64x16", "16x32",  // Layer 0.
                                  "48x16", "16x24", "96x16", "16x96"));
  // Keys and values, of 2 bytes: one head of 4, and two heads of 6.
  EXPECT_EQ(WorkerMemoryFor(shard, kTestCapacity).kv_cache,
            kTestCapacity.num_blocks * kBlockSize * 2 * 2 * (4 + 12));
}

}  // namespace
}  // namespace cistern
