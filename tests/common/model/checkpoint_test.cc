#include "common/model/checkpoint.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "common/model/formats/safetensors.h"
#include "common/model/memory/worker_memory.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"
#include "tests/support/tiny_model.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

constexpr const char* kKeys = "model.layers.1.self_attn.k_proj.weight";
constexpr const char* kSecondShard = "model-00002-of-00003.safetensors";
constexpr Capacity kCapacity{
    .num_blocks = 40, .max_model_len = 200, .max_num_seqs = 4, .max_num_batched_tokens = 64};

class CheckpointTest : public ::testing::Test {
 protected:
  absl::StatusOr<ModelLayout> WriteAndInspect() {
    checkpoint_.Write(dir_.path());
    return Inspect();
  }
  absl::StatusOr<ModelLayout> Inspect() { return InspectModel(dir_.path()); }

  TempDir dir_;
  TestCheckpoint checkpoint_ = MakeCheckpoint();
};

TEST_F(CheckpointTest, MatricesKeepTheirTypeUnlessTheirPartsDiffer) {
  checkpoint_.tensors[kKeys].dtype = "F16";
  checkpoint_.tensors["lm_head.weight"].dtype = "F16";
  const ModelLayout layout = WriteAndInspect().value();
  const auto type_of = [&layout](WeightRole role, int layer) {
    return std::ranges::find_if(
               layout.weights,
               [&](const Weight& weight) { return weight.role == role && weight.layer == layer; })
        ->format;
  };
  EXPECT_EQ(type_of(WeightRole::kQkv, 0), StorageFormat::kBf16);
  EXPECT_EQ(type_of(WeightRole::kQkv, 1), StorageFormat::kF32);
  EXPECT_EQ(type_of(WeightRole::kHead, 0), StorageFormat::kF16);
  EXPECT_EQ(type_of(WeightRole::kMlpNorm, 1), StorageFormat::kF32);
}

TEST_F(CheckpointTest, MissingTensorIsNamed) {
  checkpoint_.tensors.erase("lm_head.weight");
  EXPECT_THAT(WriteAndInspect(), FailsWith("model.safetensors: tensor lm_head.weight is missing"));
}

TEST_F(CheckpointTest, TransposedTensorIsNamed) {
  checkpoint_.tensors[kKeys].shape = {48, 24};
  EXPECT_THAT(WriteAndInspect(),
              FailsWith("k_proj.weight has shape [48, 24], but config.json implies [24, 48]"));
}

TEST_F(CheckpointTest, TensorOfAnotherTypeIsNamed) {
  checkpoint_.tensors[kKeys].dtype = "I32";
  EXPECT_THAT(WriteAndInspect(), FailsWith("k_proj.weight has type I32"));
}

TEST_F(CheckpointTest, TensorThatWouldGoUnusedIsRefused) {
  checkpoint_.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = {"F32", {1}, {1}};
  EXPECT_THAT(WriteAndInspect(), IsOk());
  checkpoint_.tensors["model.layers.0.self_attn.q_norm.weight"] = {"F32", {1}, {1}};
  EXPECT_THAT(WriteAndInspect(), FailsWith("q_norm.weight has no place"));
}

TEST_F(CheckpointTest, FilesBesideTheShardsAreIgnored) {
  checkpoint_.Write(dir_.path(), 3);
  WriteFile(dir_.path() / "consolidated.safetensors", "junk");
  WriteFile(dir_.path() / "pytorch_model.bin", "junk");
  EXPECT_EQ(Inspect().value().files.size(), 3U);
}

TEST_F(CheckpointTest, DamagedShardIsNamed) {
  checkpoint_.Write(dir_.path(), 3);
  const fs::path shard = dir_.path() / kSecondShard;
  for (const uintmax_t size : {fs::file_size(shard) - 1, uintmax_t{100}, uintmax_t{0}}) {
    fs::resize_file(shard, size);
    EXPECT_THAT(Inspect(), FailsWith(fmt::format("{}: cut short at {}", kSecondShard, size)));
  }
  WriteFile(shard, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n");
  EXPECT_THAT(Inspect(), FailsWith(fmt::format("{}: a Git LFS pointer", kSecondShard)));
  WriteFile(shard, "<html>Sign in</html>");
  EXPECT_THAT(Inspect(), FailsWith(fmt::format("{}: not a safetensors file", kSecondShard)));
  fs::remove(shard);
  EXPECT_THAT(Inspect(), FailsWith(fmt::format("{}: No such file", kSecondShard)));
  fs::copy(dir_.path() / "model-00001-of-00003.safetensors", shard);
  EXPECT_THAT(Inspect(), FailsWith("is missing, though the index puts it here"));
}

TEST_F(CheckpointTest, OneFileIsReadInPlaceOfAnIndexWithANoticeIfAShardIsLeft) {
  checkpoint_.Write(dir_.path(), 3);
  const std::vector<fs::path> shards = Inspect().value().files;
  checkpoint_.Write(dir_.path());
  for (const fs::path& shard : shards) {
    EXPECT_EQ(Inspect().value().files, std::vector{dir_.path() / "model.safetensors"});
    EXPECT_EQ(Inspect().value().notices.size(), 1U);
    fs::remove(shard);
  }
  EXPECT_THAT(Inspect().value().notices, ::testing::IsEmpty());
}

TEST_F(CheckpointTest, AStoredHeadIsTiedOnlyIfItsLastNumberIsTheTablesToo) {
  checkpoint_ = MakeCheckpoint({.vocab_size = 2000});
  checkpoint_.PatchConfig(R"({"tie_word_embeddings": true})");
  checkpoint_.tensors["lm_head.weight"] = checkpoint_.tensors["model.embed_tokens.weight"];
  EXPECT_TRUE(WriteAndInspect().value().spec.tied_head);
  checkpoint_.tensors["lm_head.weight"].values.back() += 1;
  EXPECT_FALSE(WriteAndInspect().value().spec.tied_head);
}

TEST_F(CheckpointTest, IndexMayNameOnlyFilesBesideIt) {
  checkpoint_.Write(dir_.path(), 3);
  const fs::path index = dir_.path() / "model.safetensors.index.json";
  WriteFile(index, R"({"weight_map": {"x": "../other.safetensors"}})");
  EXPECT_THAT(Inspect(), FailsWith("index.json: tensor x is not mapped to a file in the same"));
  WriteFile(index, R"({"weight_map": []})");
  EXPECT_THAT(Inspect(), FailsWith("index.json: weight_map"));
}

TEST_F(CheckpointTest, FolderWithoutAModelSaysWhatItLacks) {
  EXPECT_THAT(Inspect(), FailsWith("config.json: No such file"));
  WriteFile(dir_.path() / "config.json", checkpoint_.config);
  EXPECT_THAT(Inspect(), FailsWith("safetensors format"));
}

TEST(SafetensorsTest, MalformedHeadersAreRefused) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"a")", "header: not valid JSON"},
      {R"([])", "expected a JSON object"},
      {R"({"a\n": 1})", R"(tensor a\n: dtype)"},
      {R"({"a": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}})", "shape"},
      {R"({"a": {"dtype": "F32", "shape": [1], "data_offsets": [4, 0]}})", "not a range"},
      {R"({"a": {"dtype": "F32", "shape": [1], "data_offsets": [4]}})", "not a range"},
      {R"({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}})", "do not match"},
      {R"({"a": {"dtype": "F16", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]}})",
       "do not match"},
      {R"({"a": {"dtype": "U8", "shape": [9], "data_offsets": [0, 9]}})", "cut short"},
      {R"({"a": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]},
           "b": {"dtype": "F32", "shape": [], "data_offsets": [2, 6]}})",
       "overlap"},
  };
  for (const auto& [header, message] : cases) {
    const uint64_t length = header.size();
    const std::string start = std::string(reinterpret_cast<const char*>(&length), 8) + header;
    EXPECT_THAT(ParseSafetensorsHeader(start, std::ssize(start) + 8), FailsWith(message)) << header;
  }
}

TEST_F(CheckpointTest, ConfigAloneGivesTheSamePlanAsTheHeaders) {
  for (const char* dtype : {"BF16", "F16", "F32"}) {
    checkpoint_ = MakeCheckpoint({.biases = true, .dtype = dtype});
    const ModelLayout from_headers = WriteAndInspect().value();
    EXPECT_EQ(WorkerMemoryFor(InspectModelConfig(dir_.path()).value(), kCapacity).total(),
              WorkerMemoryFor(from_headers, kCapacity).total());
  }
}

TEST_F(CheckpointTest, PlanForSmolLm2HasItsPublishedSize) {
  checkpoint_.PatchConfig(R"({"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
      "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64,
      "tie_word_embeddings": true})");
  WriteFile(dir_.path() / "config.json", checkpoint_.config);
  const ModelLayout layout = InspectModelConfig(dir_.path()).value();
  const WorkerMemory memory = WorkerMemoryFor(layout, kCapacity);

  constexpr int64_t kParameters = 134'515'008;
  constexpr int64_t kWidenedNorms = 61 * 576;
  constexpr int64_t kBytes = (2 * (kParameters + kWidenedNorms)) + (32 * int64_t{sizeof(float)});
  EXPECT_EQ(LayOutArena(layout, kCapacity).rope_frequencies.back().end(), kBytes);
  EXPECT_EQ(memory.weights, RoundUp(kBytes, 64 * kKiB));  // What Sleep returns begins on a page.
  EXPECT_EQ(memory.kv_cache, 40 * 16 * 23'040);
}

TEST_F(CheckpointTest, PlanNeverShrinksAsTheCapacityGrows) {
  const ModelLayout layout = WriteAndInspect().value();
  for (int Capacity::* field :
       {&Capacity::num_blocks, &Capacity::max_model_len, &Capacity::max_num_seqs,
        &Capacity::max_num_batched_tokens, &Capacity::num_threads}) {
    Capacity capacity = kCapacity;
    for (int step = 0; step < 300; ++step) {
      const int64_t before = WorkerMemoryFor(layout, capacity).total();
      ++(capacity.*field);
      ASSERT_GE(WorkerMemoryFor(layout, capacity).total(), before);
    }
  }
}

}  // namespace
}  // namespace cistern
