#pragma once

#include <cstdint>
#include <span>

#include "common/ids.h"
#include "common/model/memory/accounting_layout.h"
#include "common/model/memory/worker_records.h"
#include "common/status.h"

namespace cistern {

// The worker's own record of each KV block: how many sequences hold it, and which tokens it is for.
// It checks all that the scheduler claims, so a scheduling bug causes a refused step and never lets
// one request read another's keys. Not thread-safe.
class BlockAccounting {
 public:
  BlockAccounting(std::span<std::byte> memory, const AccountingLayout& layout);

  // Holds a block that nobody else does, to write into it. Its contents are forgotten.
  absl::Status HoldToWrite(BlockId block);

  // Holds a block as a prefix cache hit. It must have been filled with `tokens`, after the same
  // tokens as those in and before the last of `earlier_blocks`.
  absl::Status HoldToRead(BlockId block, std::span<const BlockId> earlier_blocks,
                          std::span<const TokenId> tokens);

  // The block's contents stay valid for hits until it is next held to write.
  void Drop(BlockId block);

  // The keys and values of all of the block's tokens have been written.
  void MarkFilled(BlockId block, std::span<const BlockId> earlier_blocks);

  // Nothing is held or filled afterwards.
  void Clear();

  TokenId& TokenAt(std::span<const BlockId> block_table, int position) const;
  int num_held() const { return num_held_; }

 private:
  absl::Status CheckRange(BlockId block) const;
  void Hold(BlockRecord& entry);
  std::span<const TokenId> TokensIn(BlockId block) const;
  uint64_t Fingerprint(std::span<const BlockId> earlier_blocks,
                       std::span<const TokenId> tokens) const;

  std::span<BlockRecord> entries_;
  std::span<TokenId> tokens_;  // kBlockSize for each block.
  int num_held_ = 0;
};

}  // namespace cistern
