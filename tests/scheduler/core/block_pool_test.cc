#include "scheduler/core/block_pool.h"

#include <gtest/gtest.h>

#include <vector>

namespace cistern {
namespace {

using Blocks = std::vector<BlockId>;

BlockKey Key(TokenId token, PrefixId parent = PrefixId(), uint8_t tenant = 0) {
  return {.tenant = {tenant}, .parent = parent, .tokens = {token}};
}

void ReleaseFully(BlockPool& pool, const Blocks& blocks) {
  pool.BeginRelease(blocks);
  pool.EndRelease(blocks);
}

TEST(BlockPool, ABlockCannotBeReusedUntilItsReleaseIsAcknowledged) {
  BlockPool pool(1, {});
  const Blocks blocks = {pool.Allocate()};
  pool.BeginRelease(blocks);
  EXPECT_EQ(pool.counts(), BlockCounts{.releasing = 1});
  pool.EndRelease(blocks);
  EXPECT_EQ(pool.counts(), BlockCounts{.free = 1});
}

TEST(BlockPool, ASharedBlockWaitsForEveryHoldersAcknowledgement) {
  BlockPool pool(1, {});
  const Blocks blocks = {pool.Allocate()};
  pool.Publish(Key(1), blocks[0]);
  pool.BeginRelease(blocks);

  pool.Share(pool.Find(Key(1)).value().block);
  EXPECT_EQ(pool.counts(), BlockCounts{.in_use = 1});
  ReleaseFully(pool, blocks);
  EXPECT_EQ(pool.counts(), BlockCounts{.releasing = 1});
  pool.EndRelease(blocks);
  EXPECT_EQ(pool.counts(), BlockCounts{.cached = 1});
}

TEST(BlockPool, FreeBlocksGoFirstThenTheOldestSequenceFromItsTail) {
  BlockPool pool(4, {});
  const Blocks older = {pool.Allocate(), pool.Allocate()};
  const Blocks newer = {pool.Allocate(), pool.Allocate()};
  pool.Publish(Key(2, pool.Publish(Key(1), older[0])), older[1]);
  pool.Publish(Key(3), newer[0]);
  ReleaseFully(pool, older);
  ReleaseFully(pool, newer);

  const Blocks order = {pool.Allocate(), pool.Allocate(), pool.Allocate(), pool.Allocate()};
  EXPECT_EQ(order, (Blocks{newer[1], older[1], older[0], newer[0]}));
  EXPECT_FALSE(pool.Find(Key(1)));
}

TEST(BlockPool, AHitComparesTokensParentAndTenantUnderAHashOfFourBits) {
  constexpr int kCount = 40;
  BlockPool pool(3 * kCount, {.hash = [](const BlockKey& key) { return HashBlockKey(key) % 16; }});
  std::vector<std::pair<BlockKey, BlockId>> published;
  for (uint8_t i = 1; i <= kCount; ++i) {
    for (const BlockKey& key : {Key(i), Key(0, PrefixId(i)), Key(0, PrefixId(), i)}) {
      EXPECT_FALSE(pool.Find(key));
      pool.Publish(key, published.emplace_back(key, pool.Allocate()).second);
    }
  }
  for (const auto& [key, block] : published) EXPECT_EQ(pool.Find(key).value().block, block);
}

TEST(BlockPool, AChildIsNotFoundUnderWhatItsParentsBlockHoldsNext) {
  BlockPool pool(2, {});
  const BlockId parent = pool.Allocate();
  pool.Publish(Key(2, pool.Publish(Key(1), parent)), pool.Allocate());
  ReleaseFully(pool, {parent});

  ASSERT_EQ(pool.Allocate(), parent);
  EXPECT_FALSE(pool.Find(Key(2, pool.Publish(Key(9), parent))));
}

TEST(BlockPool, FlushFreesCachedBlocksAndHidesHeldOnes) {
  BlockPool pool(2, {});
  const BlockId idle = pool.Allocate();
  const BlockId held = pool.Allocate();
  pool.Publish(Key(1), idle);
  pool.Publish(Key(2), held);
  ReleaseFully(pool, {idle});

  EXPECT_EQ(pool.Flush(), 1);
  EXPECT_EQ(pool.counts(), (BlockCounts{.free = 1, .in_use = 1}));
  EXPECT_FALSE(pool.Find(Key(2)));
}

TEST(BlockPool, FlushCountsTheSameBeforeAndAfterAReleaseIsAcknowledged) {
  for (const bool keep_idle_blocks : {true, false}) {
    for (const bool acknowledged : {true, false}) {
      BlockPool pool(2, {.keep_idle_blocks = keep_idle_blocks});
      const Blocks full_and_partial = {pool.Allocate(), pool.Allocate()};
      pool.Publish(Key(1), full_and_partial.front());
      pool.BeginRelease(full_and_partial);
      if (acknowledged) pool.EndRelease(full_and_partial);

      EXPECT_EQ(pool.Flush(), keep_idle_blocks ? 1 : 0) << "acknowledged: " << acknowledged;
      if (!acknowledged) pool.EndRelease(full_and_partial);
      EXPECT_EQ(pool.counts(), BlockCounts{.free = 2});
    }
  }
}

}  // namespace
}  // namespace cistern
