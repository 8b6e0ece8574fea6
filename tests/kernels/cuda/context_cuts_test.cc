#include "kernels/cuda/attention/context_cuts.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "common/model/memory/cuda_needs.h"
#include "kernels/cuda/attention/attention.h"

namespace cistern::cuda {
namespace {

constexpr int kH100Multiprocessors = 132;
constexpr int64_t kRoomBytes = 32 * kMiB;

struct Cut {
  Cut(const std::vector<BatchSequence>& batch, int num_rows, bool decodes, const CutRules& rules) {
    const ContextCuts cuts(batch, num_rows, decodes, rules);
    decode.resize(cuts.sizes().decode_items);
    prefill.resize(cuts.sizes().prefill_items);
    rows.resize(cuts.sizes().cut_rows);
    cuts.Write(std::vector<RowPlace>(num_rows), {decode, prefill, rows});
  }

  std::vector<AttentionItem> decode;
  std::vector<AttentionItem> prefill;
  std::vector<CutRow> rows;
};

CutRules Llama8B(AttentionKernels kernels, int num_multiprocessors, int64_t room = kRoomBytes) {
  return CutRulesFor(kernels, {.num_heads = 32, .num_kv_heads = 8, .head_size = 128},
                     num_multiprocessors, room);
}

TEST(ContextCuts, ShortChunkOnALongContextGetsABlockForEveryMultiprocessor) {
  for (const auto kernels : {AttentionKernels::kHopper, AttentionKernels::kPortable}) {
    for (const int count : {58, 108, kH100Multiprocessors}) {
      const Cut cut({{0, 16, 32000}}, 16, /*decodes=*/false, Llama8B(kernels, count));
      const int num_blocks = 8 * static_cast<int>(cut.prefill.size());
      EXPECT_GT(num_blocks, count - 8);
      EXPECT_LE(num_blocks, 4 * count);
    }
  }
}

TEST(ContextCuts, NothingIsCutIfTheGpuIsFullOrThereIsNoRoom) {
  const auto hopper = AttentionKernels::kHopper;
  EXPECT_TRUE(Cut({{0, 2048, 0}}, 2048, false, Llama8B(hopper, kH100Multiprocessors)).rows.empty());
  EXPECT_TRUE(
      Cut({{0, 16, 32000}, {16, 1, 32000}}, 17, false, Llama8B(hopper, 132, 0)).rows.empty());
}

// Checks that each row's pieces follow on from each other to its own position, and that the merge
// is told where each one's result is.
void ExpectEveryRowIsCovered(const std::vector<BatchSequence>& batch, int num_rows, const Cut& cut,
                             int max_partials) {
  std::vector<int> ends(num_rows, -1);
  std::map<int, std::vector<int>> partials;
  std::set<int> used;
  for (const auto& items : {cut.decode, cut.prefill}) {
    for (const AttentionItem& item : items) {
      for (int i = 0; i < item.num_rows; ++i) {
        int& end = ends.at(item.first_row + i);
        ASSERT_EQ(item.kv_begin, std::max(end, 0));
        ASSERT_TRUE(end < 0 || item.first_partial >= 0);
        end = item.kv_end;
        if (item.first_partial < 0) continue;
        ASSERT_LT(item.first_partial + i, max_partials);
        ASSERT_TRUE(used.insert(item.first_partial + i).second);
        partials[item.first_row + i].push_back(item.first_partial + i);
      }
    }
  }
  for (const BatchSequence& sequence : batch) {
    for (int i = 0; i < sequence.num_rows; ++i) {
      ASSERT_GT(std::exchange(ends[sequence.first_row + i], 0), sequence.position + i);
    }
  }
  EXPECT_EQ(ends, std::vector(num_rows, 0)) << "a row of padding has no item";

  std::map<int, std::vector<int>> merged;
  for (const CutRow& row : cut.rows) {
    for (int i = 0; i < row.num_pieces; ++i)
      merged[row.row].push_back(row.first_partial + (i * row.stride));
  }
  EXPECT_EQ(merged, partials);
}

TEST(ContextCuts, AnyBatchIsCoveredOnceAndFitsItsRoom) {
  std::mt19937 random(1);
  // Spread evenly over the orders of magnitude.
  const auto up_to = [&](int bits) {
    return 1 + static_cast<int>(random() % (1U << (random() % (bits + 1))));
  };
  int num_cut = 0;
  for (int round = 0; round < 1000; ++round) {
    SCOPED_TRACE(round);
    const int kv_heads = up_to(5);
    const CutRules rules =
        CutRulesFor(round % 3 == 0 ? AttentionKernels::kHopper : AttentionKernels::kPortable,
                    {.num_heads = kv_heads * up_to(4), .num_kv_heads = kv_heads, .head_size = 128},
                    4 * up_to(8), up_to(9) * 64 * kKiB);
    const bool decodes = round % 2 == 0;
    std::vector<BatchSequence> batch(up_to(5));
    int num_rows = 0;
    for (BatchSequence& sequence : batch) {
      sequence = {num_rows, decodes ? 1 : up_to(8), up_to(19) - 1};
      num_rows += sequence.num_rows;
    }
    num_rows += up_to(8) - 1;

    const Cut cut(batch, num_rows, decodes, rules);
    ASSERT_NO_FATAL_FAILURE(ExpectEveryRowIsCovered(batch, num_rows, cut, rules.max_partials));
    EXPECT_LE(std::ssize(cut.decode) + std::ssize(cut.prefill), num_rows + (2 * kMaxExtraItems));
    num_cut += !cut.rows.empty() && cut.rows.front().num_pieces > 0 ? 1 : 0;
    if (!decodes) continue;
    // The graph was recorded for a step of nothing but padding.
    const Cut recorded({}, num_rows, decodes, rules);
    EXPECT_EQ(cut.decode.size(), recorded.decode.size());
    EXPECT_EQ(cut.rows.size(), recorded.rows.size());
  }
  EXPECT_GT(num_cut, 300);
}

}  // namespace
}  // namespace cistern::cuda
