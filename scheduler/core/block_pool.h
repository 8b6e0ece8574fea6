#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "common/ids.h"
#include "scheduler/core/block_counts.h"
#include "scheduler/core/prefix_cache.h"

namespace cistern {

struct CacheOptions {
  // If false, a published block is forgotten as soon as nothing holds it.
  bool keep_idle_blocks = true;
  BlockHash hash = HashBlockKey;
};

// Hands out KV blocks. A holder leaves a block in two stages, because the workers go on holding it
// until they acknowledge, and only a block that nobody holds in either sense may be overwritten:
//
//          Allocate, Share           BeginRelease              EndRelease
//   free, cached ---------> in use -------------> releasing -------------> cached, or else free
//                             ^---------------------'
//                                      Share
//
// All of its memory is taken by the constructor. Not thread-safe.
class BlockPool {
 public:
  BlockPool(int num_blocks, CacheOptions options);

  static int64_t MemoryBytes(int num_blocks);

  const BlockCounts& counts() const { return counts_; }
  int num_available() const { return counts_.free + counts_.cached; }
  bool IsAvailable(BlockId block) const;

  // A free block, or else the least recently used cached one. One must be available.
  BlockId Allocate();

  // Adds a holder to a block that Find returned.
  void Share(BlockId block);

  // Each takes a sequence's block table.
  void BeginRelease(std::span<const BlockId> blocks);
  void EndRelease(std::span<const BlockId> blocks);

  // Lets others find a held block, once the step that filled it has succeeded.
  PrefixId Publish(const BlockKey& key, BlockId block) { return cache_.Insert(key, block); }
  std::optional<CachedBlock> Find(const BlockKey& key) const { return cache_.Find(key); }

  // Unpublishes every block. Returns how many that frees: the cached ones, and the releasing ones
  // that would have become cached. So the count does not depend on when the workers acknowledge.
  int Flush();

 private:
  struct Block {
    int32_t num_holders = 0;
    int32_t num_unacknowledged = 0;
    int32_t previous = 0;  // Neighbours in the free list, while the block is available.
    int32_t next = 0;
  };

  int& CountFor(BlockId block);

  // Applies `change` to the block's record, and keeps the counts and the free list in step with it.
  template <typename Change>
  void Update(BlockId block, Change change);

  void Unlink(int32_t block);
  void LinkAfter(int32_t previous, int32_t block);

  bool keep_idle_blocks_;
  PrefixCache cache_;
  BlockCounts counts_;

  // The free list is a ring through one extra record. It holds every available block, in the order
  // that they will be handed out: the free ones, then the cached ones from the oldest.
  std::vector<Block> blocks_;
  int32_t ring_;
};

}  // namespace cistern
