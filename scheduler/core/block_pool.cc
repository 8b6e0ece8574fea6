#include "scheduler/core/block_pool.h"

#include <ranges>

#include "common/check.h"

namespace cistern {

BlockPool::BlockPool(int num_blocks, CacheOptions options)
    : keep_idle_blocks_(options.keep_idle_blocks),
      cache_(num_blocks, options.hash),
      counts_{.free = num_blocks},
      blocks_(num_blocks + 1),
      ring_(num_blocks) {
  blocks_[ring_].previous = blocks_[ring_].next = ring_;
  for (int32_t block = 0; block < num_blocks; ++block) LinkAfter(blocks_[ring_].previous, block);
}

int64_t BlockPool::MemoryBytes(int num_blocks) {
  return int64_t{sizeof(Block)} * (num_blocks + 1) + PrefixCache::MemoryBytes(num_blocks);
}

bool BlockPool::IsAvailable(BlockId block) const {
  const Block& record = blocks_[block.value()];
  return record.num_holders == 0 && record.num_unacknowledged == 0;
}

int& BlockPool::CountFor(BlockId block) {
  const Block& record = blocks_[block.value()];
  if (record.num_holders > 0) return counts_.in_use;
  if (record.num_unacknowledged > 0) return counts_.releasing;
  return cache_.Contains(block) ? counts_.cached : counts_.free;
}

template <typename Change>
void BlockPool::Update(BlockId block, Change change) {
  --CountFor(block);
  if (IsAvailable(block)) Unlink(block.value());

  Block& record = blocks_[block.value()];
  change(record);
  CISTERN_CHECK(record.num_holders >= 0 && record.num_unacknowledged >= 0);

  if (IsAvailable(block)) {
    if (!keep_idle_blocks_) cache_.Erase(block);
    LinkAfter(cache_.Contains(block) ? blocks_[ring_].previous : ring_, block.value());
  }
  ++CountFor(block);
}

BlockId BlockPool::Allocate() {
  CISTERN_CHECK(num_available() > 0);
  const BlockId block(blocks_[ring_].next);
  Update(block, [&](Block& record) {
    cache_.Erase(block);
    record.num_holders = 1;
  });
  return block;
}

void BlockPool::Share(BlockId block) {
  CISTERN_CHECK(cache_.Contains(block));
  Update(block, [](Block& record) { ++record.num_holders; });
}

void BlockPool::BeginRelease(std::span<const BlockId> blocks) {
  for (const BlockId block : blocks) {
    Update(block, [](Block& record) {
      --record.num_holders;
      ++record.num_unacknowledged;
    });
  }
}

void BlockPool::EndRelease(std::span<const BlockId> blocks) {
  // The last block goes first, so that it is evicted first: it is useless without the others.
  for (const BlockId block : std::views::reverse(blocks)) {
    Update(block, [](Block& record) { --record.num_unacknowledged; });
  }
}

int BlockPool::Flush() {
  int num_freed = 0;
  for (BlockId block; !cache_.empty(); ++block) {
    if (!cache_.Contains(block)) continue;
    if (keep_idle_blocks_ && blocks_[block.value()].num_holders == 0) ++num_freed;
    Update(block, [&](Block&) { cache_.Erase(block); });
  }
  return num_freed;
}

void BlockPool::Unlink(int32_t block) {
  const Block& record = blocks_[block];
  blocks_[record.previous].next = record.next;
  blocks_[record.next].previous = record.previous;
}

void BlockPool::LinkAfter(int32_t previous, int32_t block) {
  const int32_t next = blocks_[previous].next;
  blocks_[block].previous = previous;
  blocks_[block].next = next;
  blocks_[previous].next = block;
  blocks_[next].previous = block;
}

}  // namespace cistern
