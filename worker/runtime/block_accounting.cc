#include "worker/runtime/block_accounting.h"

#include <absl/hash/hash.h>
#include <absl/types/span.h>

#include <algorithm>

#include "common/capacity.h"

namespace cistern {

BlockAccounting::BlockAccounting(std::span<std::byte> memory, const AccountingLayout& layout)
    : entries_(layout.block_records.In<BlockRecord>(memory)),
      tokens_(layout.block_tokens.In<TokenId>(memory)) {
  Clear();
}

absl::Status BlockAccounting::HoldToWrite(BlockId block) {
  RETURN_IF_ERROR(CheckRange(block));
  BlockRecord& entry = entries_[block.value()];
  if (entry.num_holders > 0) {
    return Invalid("block {} cannot be written: it is already held", block.value());
  }
  entry.fingerprint = 0;
  Hold(entry);
  return absl::OkStatus();
}

absl::Status BlockAccounting::HoldToRead(BlockId block, std::span<const BlockId> earlier_blocks,
                                         std::span<const TokenId> tokens) {
  RETURN_IF_ERROR(CheckRange(block));
  BlockRecord& entry = entries_[block.value()];
  if (entry.fingerprint == 0) {
    return Invalid("block {} is not a hit: it has not been filled", block.value());
  }
  if (!std::ranges::equal(tokens, TokensIn(block))) {
    return Invalid("block {} is not a hit: it holds other tokens", block.value());
  }
  if (entry.fingerprint != Fingerprint(earlier_blocks, tokens)) {
    return Invalid("block {} is not a hit: its tokens followed another prefix", block.value());
  }
  Hold(entry);
  return absl::OkStatus();
}

void BlockAccounting::Drop(BlockId block) {
  if (--entries_[block.value()].num_holders == 0) --num_held_;
}

void BlockAccounting::MarkFilled(BlockId block, std::span<const BlockId> earlier_blocks) {
  entries_[block.value()].fingerprint = Fingerprint(earlier_blocks, TokensIn(block));
}

void BlockAccounting::Clear() {
  std::ranges::fill(entries_, BlockRecord{});
  num_held_ = 0;
}

TokenId& BlockAccounting::TokenAt(std::span<const BlockId> block_table, int position) const {
  const size_t block = block_table[position / kBlockSize].value();
  return tokens_[(block * kBlockSize) + (position % kBlockSize)];
}

absl::Status BlockAccounting::CheckRange(BlockId block) const {
  if (block.value() >= 0 && block.value() < std::ssize(entries_)) return absl::OkStatus();
  return Invalid("block {} is outside the pool of {}", block.value(), entries_.size());
}

void BlockAccounting::Hold(BlockRecord& entry) {
  if (entry.num_holders++ == 0) ++num_held_;
}

std::span<const TokenId> BlockAccounting::TokensIn(BlockId block) const {
  return tokens_.subspan(static_cast<size_t>(block.value()) * kBlockSize, kBlockSize);
}

uint64_t BlockAccounting::Fingerprint(std::span<const BlockId> earlier_blocks,
                                      std::span<const TokenId> tokens) const {
  const uint64_t prefix =
      earlier_blocks.empty() ? 0 : entries_[earlier_blocks.back().value()].fingerprint;
  return absl::HashOf(prefix, absl::MakeConstSpan(tokens.data(), tokens.size())) | 1;
}

}  // namespace cistern
