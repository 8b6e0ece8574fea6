// The digest, the shards and the bands of a model with quantised parts.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "common/model/formats/catalog.h"
#include "common/model/memory/bands.h"
#include "common/model/shard.h"
#include "common/model/weight_digest.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"
#include "tests/support/tiny_model.h"

namespace cistern {
namespace {

using ::testing::ElementsAre;

class QuantizedLayoutTest : public ::testing::Test {
 protected:
  static constexpr int kGroupSize = 64;

  void Start(const TinyModel& model) {
    checkpoint_ = MakeCheckpoint(model);
    checkpoint_.PatchConfig(R"({"quantization_config": {"quant_method": "gptq", "bits": 4,
                                "group_size": 64, "dynamic": {".*v_proj": {"sym": false, "bits": 8}}}})");
  }

  // Replaces a matrix of the first layer with random numbers in GPTQ's layout.
  void Pack(const std::string& name, bool is_scattered = false) {
    const std::string module = "model.layers.0." + name;
    const std::vector<int64_t> shape =
        checkpoint_.tensors.extract(module + ".weight").mapped().shape;
    const int64_t rows = shape[0];
    const int64_t cols = shape[1];
    const int64_t spans = CeilDiv<int64_t>(cols, kGroupSize);
    const int per_word = name.ends_with("v_proj") ? 4 : 8;
    const auto add = [&](const char* suffix, const char* dtype, int64_t lines, int64_t items,
                         auto make) {
      TestTensor& tensor = checkpoint_.tensors[module + suffix];
      tensor = {dtype, {lines, items}, std::vector<float>(lines * items)};
      std::ranges::generate(tensor.values, make);
    };
    const auto word = [&] { return std::bit_cast<float>(static_cast<uint32_t>(random_())); };
    add(".qweight", "I32", cols / per_word, rows, word);
    add(".qzeros", "I32", spans, rows / per_word, word);
    add(".scales", "F16", spans, rows, [&] { return static_cast<float>(1 + (random_() % 100)); });
    add(".g_idx", "I32", 1, cols,
        [col = 0]() mutable { return std::bit_cast<float>(col++ / kGroupSize); });
    if (is_scattered) std::ranges::shuffle(checkpoint_.tensors[module + ".g_idx"].values, random_);
  }

  void PackAll(bool is_scattered) {
    for (const char* name : {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
                             "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}) {
      Pack(name, is_scattered);
    }
  }

  ModelLayout Written(int num_shards = 1) const {
    std::filesystem::remove(dir_.path() / "model.safetensors");
    checkpoint_.Write(dir_.path(), num_shards);
    return InspectModel(dir_.path()).value();
  }

  static uint64_t SumOfShares(const ModelLayout& model, int num_ranks) {
    uint64_t sum = 0;
    for (int rank = 0; rank < num_ranks; ++rank) {
      sum += ReadDigest(ShardOf(model, rank, num_ranks).value(), absl::OkStatus).value().share;
    }
    return sum;
  }

  static const Weight& MatrixOf(const ModelLayout& model, WeightRole role) {
    return *std::ranges::find(model.weights, role, &Weight::role);
  }

  // Each band as "first row+rows format".
  static std::vector<std::string> BandsIn(const ModelLayout& model, WeightRole role) {
    std::vector<std::string> bands;
    int64_t end = 0;
    for (const Band& band : BandsOf(model.spec, MatrixOf(model, role), {})) {
      EXPECT_GE(band.matrix.offset, end);
      EXPECT_GE(band.input_order.offset, band.matrix.end());
      end = band.input_order.end();
      bands.push_back(fmt::format("{}+{} {}{}", band.first_row, band.rows,
                                  band.format == StorageFormat::kQuantized
                                      ? fmt::format("int{}", BitsOf(band.quant.code))
                                      : NameOf(band.format),
                                  band.input_order.bytes > 0 ? " ordered" : ""));
    }
    return bands;
  }

  static TinyModel SixHeads() {
    return {.vocab_size = 200,
            .hidden_size = 128,
            .intermediate_size = 224,
            .num_layers = 1,
            .num_heads = 6,
            .head_size = 32};
  }

  TempDir dir_;
  TestCheckpoint checkpoint_;
  std::mt19937 random_{SixHeads().seed};
};

TEST_F(QuantizedLayoutTest, SharesAddUpToTheSameForAnyRanksAndFiles) {
  for (const bool is_scattered : {false, true}) {
    Start(SixHeads());
    PackAll(is_scattered);
    const uint64_t whole = SumOfShares(Written(), 1);
    const ModelLayout in_shards = Written(3);
    for (const int num_ranks : {1, 2, 3, 4}) {
      EXPECT_EQ(SumOfShares(in_shards, num_ranks), whole) << num_ranks << " ranks";
    }
  }
}

TEST_F(QuantizedLayoutTest, EveryByteOfCodesScalesAndZeroPointsCounts) {
  Start({.vocab_size = 2,
         .hidden_size = 8,
         .intermediate_size = 96,
         .num_layers = 1,
         .num_heads = 1,
         .num_kv_heads = 1,
         .head_size = 2});
  Pack("mlp.down_proj", /*is_scattered=*/true);
  const ModelLayout model = Written();
  const Catalog catalog = ListTensors(dir_.path()).value();
  std::fstream file(model.files[0], std::ios::in | std::ios::out | std::ios::binary);
  std::set<uint64_t> seen = {SumOfShares(model, 1)};
  for (const auto& [name, entry] : catalog.entries) {
    if (name.find("down_proj") == std::string::npos) continue;
    for (int64_t i = 0; i < entry.tensor.size_bytes; ++i) {
      const int64_t at = entry.tensor.offset_bytes + i;
      const int byte = file.seekg(at).get();
      file.seekp(at).put(static_cast<char>(byte ^ 1)).flush();
      EXPECT_TRUE(seen.insert(SumOfShares(model, 1)).second) << name << ", byte " << i;
      file.seekp(at).put(static_cast<char>(byte)).flush();
    }
  }
  EXPECT_EQ(seen.size(), 1U + (8 * 96 / 2) + (2 * 4) + (2 * 8 * 2) + (96 * 4));
}

TEST_F(QuantizedLayoutTest, RankThatSharesAMatrixByColumnsHoldsADigestOfAllOfIt) {
  Start(SixHeads());
  PackAll(/*is_scattered=*/true);
  const auto held = [&] {
    return ReadDigest(ShardOf(Written(), 1, 2).value(), absl::OkStatus).value().held;
  };
  const uint64_t before = held();
  std::ranges::reverse(checkpoint_.tensors["model.layers.0.mlp.down_proj.g_idx"].values);
  const uint64_t reordered = held();
  EXPECT_NE(reordered, before);
  checkpoint_.tensors["model.layers.0.mlp.down_proj.scales"].values.back() += 1;
  EXPECT_NE(held(), reordered);
}

TEST_F(QuantizedLayoutTest, RanksMayNotCutARun) {
  Start({.hidden_size = 64,
         .intermediate_size = 64,
         .num_layers = 1,
         .num_heads = 6,
         .head_size = 16});
  Pack("self_attn.o_proj");
  EXPECT_THAT(ShardOf(Written(), 0, 2),
              FailsWith("o_proj.weight is quantised, and these ranks cannot"));
}

TEST_F(QuantizedLayoutTest, NeighboursInOneFormatShareABand) {
  Start(SixHeads());
  for (const char* name :
       {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.up_proj"})
    Pack(name);
  const ModelLayout model = Written();
  EXPECT_THAT(BandsIn(model, WeightRole::kQkv), ElementsAre("0+256 int4", "256+64 int8"));
  EXPECT_THAT(BandsIn(model, WeightRole::kGateUp), ElementsAre("0+224 bf16", "224+224 int4"));
  EXPECT_THAT(BandsIn(ShardOf(model, 1, 2).value(), WeightRole::kQkv),
              ElementsAre("0+128 int4", "128+32 int8"));
}

TEST_F(QuantizedLayoutTest, TensorsWithScatteredSpansHaveABandAndAnOrderEach) {
  Start(SixHeads());
  PackAll(/*is_scattered=*/true);
  const ModelLayout model = Written();
  EXPECT_THAT(BandsIn(model, WeightRole::kGateUp),
              ElementsAre("0+224 int4 ordered", "224+224 int4 ordered"));

  // Rank 1 has 96 of the 224 columns, in four groups. Each may need 31 more.
  const ModelLayout shard = ShardOf(model, 1, 2).value();
  const Band down = BandsOf(shard.spec, MatrixOf(shard, WeightRole::kDown), {}).at(0);
  EXPECT_EQ(down.cols, 192);
  EXPECT_EQ(down.input_order.bytes, 192 * 4);
  EXPECT_EQ(down.matrix.bytes, 128 * ((192 / 2) + (6 * (2 + 1))));
}

}  // namespace
}  // namespace cistern
