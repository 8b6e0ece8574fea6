#include "common/model/weight_digest.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <set>
#include <span>
#include <vector>

#include "common/model/shard.h"
#include "common/model/weights_check.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"
#include "tests/support/tiny_model.h"

namespace cistern {
namespace {

class WeightDigestTest : public ::testing::Test {
 protected:
  WeightDigest DigestOf(int rank = 0, int num_ranks = 1) const {
    const ModelLayout shard = ShardOf(InspectModel(dir_.path()).value(), rank, num_ranks).value();
    return ReadDigest(shard, absl::OkStatus).value();
  }

  TempDir dir_;
  TestCheckpoint checkpoint_ = MakeCheckpoint();
};

TEST_F(WeightDigestTest, SharesAddUpToTheSameForAnyRanksAndFiles) {
  // With few MLP columns for each head, more ranks cut them at other places.
  for (const int intermediate_size : {64, 72, 9, 512}) {
    checkpoint_ = MakeCheckpoint({.vocab_size = 2000,
                                  .intermediate_size = intermediate_size,
                                  .num_heads = 6,
                                  .biases = true});
    checkpoint_.Write(dir_.path());
    const WeightDigest whole = DigestOf();
    EXPECT_EQ(whole.share, whole.held);

    std::filesystem::remove(dir_.path() / "model.safetensors");
    checkpoint_.Write(dir_.path(), 3);
    for (int num_ranks = 1; num_ranks <= 6; ++num_ranks) {
      uint64_t sum = 0;
      for (int rank = 0; rank < num_ranks; ++rank) sum += DigestOf(rank, num_ranks).share;
      EXPECT_EQ(sum, whole.share) << intermediate_size << " columns on " << num_ranks;
    }
  }
}

TEST_F(WeightDigestTest, EveryByteCounts) {
  MakeCheckpoint({.vocab_size = 5,
                  .hidden_size = 4,
                  .intermediate_size = 6,
                  .num_layers = 1,
                  .head_size = 2,
                  .biases = true})
      .Write(dir_.path());
  const ModelLayout model = InspectModel(dir_.path()).value();
  std::fstream file(model.files[0], std::ios::in | std::ios::out | std::ios::binary);
  uint64_t header_bytes = 0;
  file.read(reinterpret_cast<char*>(&header_bytes), sizeof(header_bytes));
  const auto end = static_cast<int64_t>(file_size(model.files[0]));

  std::set<uint64_t> seen = {DigestOf().share};
  for (auto at = static_cast<int64_t>(sizeof(header_bytes) + header_bytes); at < end; ++at) {
    const int byte = file.seekg(at).get();
    file.seekp(at).put(static_cast<char>(byte ^ 1)).flush();
    EXPECT_TRUE(seen.insert(ReadDigest(model, absl::OkStatus)->share).second) << "byte " << at;
    file.seekp(at).put(static_cast<char>(byte)).flush();
  }
  EXPECT_GT(seen.size(), 400U);
}

TEST_F(WeightDigestTest, MovingNumbersCounts) {
  std::set<uint64_t> seen;
  const auto is_new = [&] {
    checkpoint_.Write(dir_.path());
    return seen.insert(DigestOf().share).second;
  };
  ASSERT_TRUE(is_new());
  std::vector<float>& table = checkpoint_.tensors["model.embed_tokens.weight"].values;
  std::swap_ranges(table.begin(), table.begin() + 48, table.begin() + 48);
  EXPECT_TRUE(is_new()) << "two rows";
  std::vector<float>& out = checkpoint_.tensors["model.layers.0.self_attn.o_proj.weight"].values;
  std::swap_ranges(out.begin(), out.begin() + 12, out.begin() + 12);
  EXPECT_TRUE(is_new()) << "two heads' columns";
  std::swap(checkpoint_.tensors["model.layers.0.mlp.up_proj.weight"],
            checkpoint_.tensors["model.layers.1.mlp.up_proj.weight"]);
  EXPECT_TRUE(is_new()) << "two tensors";
}

TEST_F(WeightDigestTest, SwappingTwoRanksSlicesCounts) {
  checkpoint_ = MakeCheckpoint({.vocab_size = 2048, .intermediate_size = 128});
  std::set<uint64_t> seen;
  const auto is_new = [&] {
    checkpoint_.Write(dir_.path());
    return seen.insert(DigestOf(0, 2).share + DigestOf(1, 2).share).second;
  };
  ASSERT_TRUE(is_new());
  const auto swap_halves = [](std::span<float> numbers) {
    std::ranges::rotate(numbers, numbers.begin() + (std::ssize(numbers) / 2));
  };
  for (const char* name : {"model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight",
                           "model.layers.0.self_attn.q_proj.weight"}) {
    swap_halves(checkpoint_.tensors[name].values);
    EXPECT_TRUE(is_new()) << "the rows of " << name;
  }
  const std::span<float> down = checkpoint_.tensors["model.layers.0.mlp.down_proj.weight"].values;
  for (size_t start = 0; start < down.size(); start += 128) swap_halves(down.subspan(start, 128));
  EXPECT_TRUE(is_new()) << "columns";
}

TEST_F(WeightDigestTest, RankWithAnotherCopyOfWhatRankZeroHoldsIsRefused) {
  checkpoint_.tensors["model.norm.weight"].values[7] += 1;
  checkpoint_.Write(dir_.path());
  const WeightDigest other = DigestOf(1, 2);
  MakeCheckpoint().Write(dir_.path());
  ASSERT_EQ(other.share, DigestOf(1, 2).share);

  WeightsCheck check(dir_.path(), 2);
  EXPECT_THAT(check.Check(1, {other}, absl::OkStatus), FailsWith("its copy of the weights"));
  EXPECT_THAT(check.Check(1, {DigestOf(1, 2)}, absl::OkStatus), IsOk());
}

TEST_F(WeightDigestTest, FilesAreReadAgainOnlyForARankThatDidNotReadTheSameOnes) {
  checkpoint_.Write(dir_.path());
  const auto stop = [] { return absl::CancelledError("it began to read"); };
  WeightsCheck check(dir_.path(), 1);
  EXPECT_THAT(check.Check(0, {DigestOf(), kNoStamp}, stop), FailsWith("it began to read"));
  EXPECT_THAT(check.Check(0, {DigestOf(), StampOfFiles(dir_.path())}, stop), IsOk());
}

}  // namespace
}  // namespace cistern
