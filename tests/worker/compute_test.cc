// What a worker computes, from checkpoints stored in every way.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <vector>

#include "common/model/memory/worker_memory.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/test_worker.h"
#include "worker/model/convert.h"
#include "worker/model/weight_loader.h"
#include "worker/runtime/loaded_model.h"
#include "worker/service/cpu_device.h"

namespace cistern {
namespace {

using ::testing::ElementsAre;
using ::testing::Ne;
using Logprobs = std::vector<TokenLogprob>;

constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";

Logprobs ScoresOf(const TestCheckpoint& checkpoint, int num_shards = 1) {
  TestWorker worker(checkpoint, kTestCapacity, num_shards);
  return worker.Step({Scoring(FirstChunk(1, Prompt(20), {0, 1}))}).value().logprobs;
}

// Runs a first chunk that has all its blocks, and returns `count` sampled tokens.
Logprobs Generate(TestWorker& worker, const Chunk& first, int count) {
  Logprobs sampled = worker.Step({first}).value().logprobs;
  for (int position = first.position + first.num_tokens; std::ssize(sampled) < count; ++position) {
    sampled.push_back(
        worker.Step({NextChunk(first.sequence.value(), position)}).value().logprobs.at(0));
  }
  return sampled;
}

std::vector<TokenId> TokensOf(const Logprobs& logprobs) {
  std::vector<TokenId> tokens;
  for (const TokenLogprob& entry : logprobs) tokens.push_back(entry.token);
  return tokens;
}

TEST(LoadingTest, EveryTensorAffectsTheResult) {
  const TestCheckpoint original = MakeCheckpoint({.num_layers = 2, .biases = true});
  const Logprobs expected = ScoresOf(original);
  for (const auto& [name, tensor] : original.tensors) {
    TestCheckpoint changed = original;
    for (float& value : changed.tensors[name].values) value = -value;
    EXPECT_NE(ScoresOf(changed), expected) << name;
  }
}

TEST(LoadingTest, ShardsGiveTheSameBitsAsOneFile) {
  const TestCheckpoint checkpoint = MakeCheckpoint({.family = "qwen2"});
  EXPECT_EQ(ScoresOf(checkpoint, 3), ScoresOf(checkpoint));
}

TEST(LoadingTest, StoredTypeDoesNotChangeEqualWeights) {
  const Logprobs expected = ScoresOf(MakeCheckpoint({.biases = true, .dtype = "F32"}));
  EXPECT_EQ(ScoresOf(MakeCheckpoint({.biases = true, .dtype = "F16"})), expected);
  TestCheckpoint checkpoint = MakeCheckpoint({.biases = true, .dtype = "BF16"});
  EXPECT_EQ(ScoresOf(checkpoint), expected);

  checkpoint.tensors["model.layers.0.self_attn.k_proj.weight"].dtype = "F16";
  checkpoint.tensors["model.layers.1.mlp.up_proj.weight"].dtype = "F32";
  EXPECT_EQ(ScoresOf(checkpoint), expected);
}

TEST(LoadingTest, TiedTableMayBeStoredUnderEitherNameOrBoth) {
  TestCheckpoint checkpoint = MakeCheckpoint();
  checkpoint.tensors[kHead] = checkpoint.tensors[kEmbedding];
  const Logprobs untied = ScoresOf(checkpoint);

  checkpoint.PatchConfig(R"({"tie_word_embeddings": true})");
  EXPECT_EQ(ScoresOf(checkpoint), untied);
  for (const char* name : {kHead, kEmbedding}) {
    TestCheckpoint one_copy = checkpoint;
    one_copy.tensors.erase(name);
    EXPECT_EQ(ScoresOf(one_copy), untied) << name;
  }
}

class LoaderTest : public ::testing::Test {
 protected:
  void Inspect(const TestCheckpoint& checkpoint) {
    checkpoint.Write(dir_.path());
    model_ = InspectModel(dir_.path()).value();
    layout_ = LayOutArena(model_, kTestCapacity);
    arena_ = MakeHostArena(layout_.releasable).value();
  }
  absl::StatusOr<ModelWeights> Load() {
    const auto scratch = layout_.backend_scratch.In(arena_->bytes());
    return LoadWeights(model_, kTestCapacity, arena_->bytes(),
                       *MakeCpuBackend(kTestCapacity, scratch));
  }

  TempDir dir_;
  ModelLayout model_;
  ArenaLayout layout_;
  std::unique_ptr<Arena> arena_;
};

TEST_F(LoaderTest, ExtremeHalfPrecisionValuesWidenExactly) {
  TestCheckpoint checkpoint = MakeCheckpoint({.dtype = "F16"});
  std::vector<float>& values = checkpoint.tensors["model.norm.weight"].values;
  values = {0x1p-24F, -0x3FFp-24F, 0x1p-14F, 65504, -INFINITY, 0x7FFp-10F};
  values.resize(48);
  Inspect(checkpoint);
  const std::span<const float> loaded = Load().value().final_norm.scale;
  EXPECT_EQ(std::vector(loaded.begin(), loaded.end()), values);
}

TEST(ConvertTest, NarrowingToBf16RoundsToNearestEvenAndKeepsNaN) {
  std::vector<uint32_t> floats = {0x3F808000, 0x3F818000, 0x3F808001, 0xBF807FFF,
                                  0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF, 0x00018000};
  const std::span<std::byte> room = std::as_writable_bytes(std::span(floats));
  ConvertInPlace(StorageFormat::kF32, StorageFormat::kBf16, room);
  std::vector<uint16_t> narrow(floats.size());
  std::memcpy(narrow.data(), room.data(), room.size() / 2);
  EXPECT_THAT(narrow,
              testing::ElementsAre(0x3F80, 0x3F82, 0x3F81, 0xBF80, 0x7F80, 0x7FC0, 0x7FC0, 0x0002));
}

// The expected bits are numpy's.
TEST(ConvertTest, NarrowingToF16RoundsToNearestEvenAndOverflowsToInfinity) {
  std::vector<float> floats = {1 + 0x1p-11F, 1 + 0x3p-11F, 0x1p-12F - 2, 0x1p-25F, 0x3p-25F,
                               0x1.ffep-15F, 65519,        65520,        -3e38F,   NAN};
  const std::span<std::byte> room = std::as_writable_bytes(std::span(floats));
  ConvertInPlace(StorageFormat::kF32, StorageFormat::kF16, room);
  std::vector<uint16_t> narrow(floats.size());
  std::memcpy(narrow.data(), room.data(), room.size() / 2);
  EXPECT_THAT(narrow, testing::ElementsAre(0x3C00, 0x3C02, 0xC000, 0x0000, 0x0002, 0x0400, 0x7BFF,
                                           0x7C00, 0xFC00, 0x7E00));
}

TEST_F(LoaderTest, FileThatShrinksAfterInspectionIsNamed) {
  Inspect(MakeCheckpoint());
  std::filesystem::resize_file(dir_.path() / "model.safetensors", 5000);
  EXPECT_THAT(Load(), FailsWith("model.safetensors: cut short"));
}

// The kernels abort on such types, and a scheduler can send any.
TEST_F(LoaderTest, TypesThatTheCpuCannotRunAreRefused) {
  Inspect(MakeCheckpoint());
  const auto load = [&](DType activation_dtype, KvFormat kv_format) {
    Capacity capacity = kTestCapacity;
    capacity.activation_dtype = activation_dtype;
    capacity.kv_format = kv_format;
    return LoadModel(dir_.path(), capacity, /*rank=*/0, CpuDevice()).status();
  };
  const auto is_refused = FailsWith("activation type and KV format");
  EXPECT_THAT(load(DType::kF32, KvFormat::kF16), IsOk());
  EXPECT_THAT(load(DType::kF32, KvFormat::kBf16), is_refused);
  EXPECT_THAT(load(DType::kF16, KvFormat::kF16), is_refused);
  EXPECT_THAT(load(DType::kBf16, KvFormat::kF32), is_refused);
}

TEST(ComputeTest, SmallestCapacityGivesTheSameBitsATokenAtATime) {
  TestWorker worker(
      MakeCheckpoint(),
      {.num_blocks = 2, .max_model_len = 21, .max_num_seqs = 1, .max_num_batched_tokens = 1});
  Logprobs logprobs;
  for (int position = 0; position < 20; ++position) {
    Chunk chunk = position == 0 ? FirstChunk(1, Prompt(20), {1, 0}) : NextChunk(1, position);
    chunk.num_tokens = 1;
    chunk.sample = position == 19;
    chunk.score_position = position + 1;
    chunk.num_scored = chunk.sample ? 0 : 1;
    logprobs.push_back(worker.Step({chunk}).value().logprobs.at(0));
  }
  EXPECT_EQ(logprobs, ScoresOf(MakeCheckpoint()));
}

TEST(ComputeTest, SampledTokensScoreTheSameAsAPrompt) {
  TestWorker worker;
  Chunk first = FirstChunk(1, Prompt(10), {5, 2, 9});
  first.start->sampling.rules = {.seed = 7};
  const Logprobs sampled = Generate(worker, first, 30);

  std::vector<TokenId> tokens = Prompt(10);
  for (const TokenId token : TokensOf(sampled)) tokens.push_back(token);
  Chunk scoring = FirstChunk(2, tokens, {0, 1, 3});
  scoring.score_position = 10;
  scoring.num_scored = 30;
  scoring.sample = false;
  EXPECT_EQ(worker.Step({scoring}).value().logprobs, sampled);
}

TEST(ComputeTest, ReadmittedSequenceGoesOnAsIfItHadNeverLeft) {
  TestWorker worker;
  Chunk first = FirstChunk(1, Prompt(10), {5, 2, 9});
  first.start->sampling.rules = {.repetition_penalty = 1.5F, .frequency_penalty = 1, .seed = 3};
  const Logprobs whole = Generate(worker, first, 30);
  worker.Release(30, {1});

  std::vector<TokenId> tokens = Prompt(10);
  for (int i = 0; i < 12; ++i) tokens.push_back(whole[i].token);
  Chunk again = FirstChunk(2, tokens, {5, 7, 8}, /*position=*/16);
  again.start->num_prompt_tokens = 10;
  again.start->sampling = first.start->sampling;
  EXPECT_EQ(Generate(worker, again, 18), Logprobs(whole.begin() + 12, whole.end()));
}

TEST(ComputeTest, BatchedResultIsEachChunksOwnInTurn) {
  std::vector<Chunk> chunks = {Scoring(FirstChunk(1, Prompt(5, 1), {0})),
                               FirstChunk(2, Prompt(20, 2), {1, 2}),
                               Scoring(FirstChunk(3, Prompt(7, 3), {3}))};
  chunks[0].start->num_top_prompt_logprobs = 2;
  chunks[1].sample = false;
  chunks[2].start->sampling.num_top_logprobs = 20;

  TestWorker worker;
  Logprobs alone;
  for (const Chunk& chunk : chunks) {
    const Logprobs own = worker.Step({chunk}).value().logprobs;
    alone.insert(alone.end(), own.begin(), own.end());
  }
  worker.StartNextEpoch();
  const StepResult together = worker.Step(chunks).value();
  EXPECT_EQ(together.logprobs, alone);
  EXPECT_EQ(together.chunks.at(0).num_logprobs, (4 * 3) + 1);
  EXPECT_EQ(together.chunks.at(1).num_logprobs, 0);
  EXPECT_EQ(together.chunks.at(2).num_logprobs, 6 + 21);
}

// A step that scores takes all its rows through the last layer. The logits tile holds 160 rows.
TEST(ComputeTest, LeavingOutUnsampledRowsChangesNoBitHoweverManyAreSampled) {
  TestWorker worker(
      MakeCheckpoint(),
      {.num_blocks = 200, .max_model_len = 16, .max_num_seqs = 200, .max_num_batched_tokens = 600});
  for (const int num_sequences : {1, 160, 161, 200}) {
    std::vector<Chunk> chunks;
    Logprobs expected;
    for (int i = 0; i < num_sequences; ++i) {
      chunks.push_back(FirstChunk(i + 1, Prompt(2 + (i % 2), i), {i}));
      expected.push_back(worker.Step({Scoring(chunks.back())}).value().logprobs.back());
    }
    worker.StartNextEpoch();
    EXPECT_EQ(worker.Step(chunks).value().logprobs, expected) << num_sequences;
    worker.StartNextEpoch();
  }
}

TEST(ComputeTest, StopTokensAreBannedUntilMinTokens) {
  TestWorker worker;
  Chunk first = FirstChunk(1, Prompt(5), {0});
  first.start->sampling.logit_bias = {{42, 100}};
  first.start->sampling.stop_tokens = {42};
  first.start->sampling.min_tokens = 2;
  EXPECT_THAT(TokensOf(Generate(worker, first, 3)), ElementsAre(Ne(42), Ne(42), 42));
}

TEST(ComputeTest, SequenceWithLogitsThatAreNotFiniteFailsAlone) {
  TestCheckpoint checkpoint = MakeCheckpoint();
  checkpoint.tensors[kEmbedding].values.front() = NAN;  // Token 0, which Prompt(20) lacks.
  TestWorker worker(checkpoint);
  const StepResult result =
      worker.Step({FirstChunk(1, {7, 0, 7}, {2}), Scoring(FirstChunk(2, Prompt(20), {0, 1}))})
          .value();
  EXPECT_FALSE(result.chunks.at(0).finite);
  EXPECT_TRUE(result.chunks.at(1).finite);
  EXPECT_EQ(Logprobs(result.logprobs.begin() + 1, result.logprobs.end()),
            ScoresOf(MakeCheckpoint()));
}

}  // namespace
}  // namespace cistern
