#include "kernels/cuda/attention/context_cuts.h"

#include <algorithm>

#include "common/check.h"
#include "common/model/memory/cuda_needs.h"

namespace cistern::cuda {
namespace {

// A context in pieces of equal length, but for the last.
struct Pieces {
  Pieces(int context_tokens, int min_tokens, const KernelFit& fit)
      : tokens(
            RoundUp(CeilDiv(std::max(context_tokens, 1), std::max(context_tokens / min_tokens, 1)),
                    fit.tile_tokens)),
        count(std::max(CeilDiv(context_tokens, tokens), 1)) {}

  int tokens;
  int count;
};

template <typename T>
void Append(const T& entry, std::span<T>& unfilled) {
  CISTERN_CHECK(!unfilled.empty());
  unfilled.front() = entry;
  unfilled = unfilled.subspan(1);
}

}  // namespace

const KernelFit& ContextCuts::FitOf(Kernel kernel) const {
  return kernel == Kernel::kDecode ? rules_.decode : rules_.prefill;
}

// The items have no block table.
template <typename Visit>
void ContextCuts::ForEachUncutItem(Kernel kernel, const Visit& visit) const {
  int row = 0;
  for (const BatchSequence& sequence : batch_) {
    row += sequence.num_rows;
    if ((sequence.num_rows == 1) != (kernel == Kernel::kDecode)) continue;
    for (int first = 0; first < sequence.num_rows; first += kItemRows) {
      const int count = std::min(kItemRows, sequence.num_rows - first);
      visit({.first_row = sequence.first_row + first,
             .num_rows = count,
             .position = sequence.position + first,
             .kv_end = sequence.position + first + count});
    }
  }
  if (decodes_ != (kernel == Kernel::kDecode)) return;
  for (const int most = decodes_ ? 1 : kItemRows; row < num_rows_; row += most) {
    visit({.first_row = row, .num_rows = std::min(most, num_rows_ - row)});
  }
}

ContextCuts::Choice ContextCuts::Try(Kernel kernel, int piece_tokens) const {
  const KernelFit& fit = FitOf(kernel);
  Choice choice = {.piece_tokens = piece_tokens};
  int64_t num_blocks = 0;
  int longest = 0;
  ForEachUncutItem(kernel, [&](const AttentionItem& item) {
    const Pieces pieces(item.kv_end, piece_tokens, fit);
    choice.num_items += pieces.count;
    choice.num_extra_items += pieces.count - 1;
    if (pieces.count > 1) {
      choice.num_cut_rows += item.num_rows;
      choice.num_partials += item.num_rows * pieces.count;
    }
    if (item.kv_end == 0) return;
    const int64_t blocks = int64_t{rules_.num_kv_heads} *
                           CeilDiv(item.num_rows * rules_.group_size, fit.queries_per_block);
    choice.work += blocks * item.kv_end;
    num_blocks += blocks * pieces.count;
    longest = std::max(longest, pieces.tokens);
  });
  if (num_blocks == 0) return choice;
  // Starting and ending a block costs about as much as half of the shortest piece.
  const int64_t num_waves = CeilDiv<int64_t>(num_blocks, fit.resident_blocks);
  choice.time = std::max<int64_t>(longest, num_waves * choice.work / num_blocks) +
                (num_waves * fit.min_piece_tokens / 2);
  return choice;
}

// Tries pieces that would fill the GPU once, twice and so on, and takes the quickest that fit.
ContextCuts::Choice ContextCuts::Choose(Kernel kernel, int max_partials) const {
  const KernelFit& fit = FitOf(kernel);
  Choice best = Try(kernel, kWholeContext);
  for (int waves = 1; waves <= fit.max_waves; ++waves) {
    const auto share = CeilDiv<int64_t>(best.work, int64_t{waves} * fit.resident_blocks);
    int tokens = static_cast<int>(std::clamp<int64_t>(share, fit.min_piece_tokens, kWholeContext));
    Choice choice = Try(kernel, tokens);
    while (choice.num_partials > max_partials || choice.num_extra_items > kMaxExtraItems) {
      choice = Try(kernel, tokens *= 2);
    }
    if (choice.time < best.time) best = choice;
  }
  return best;
}

ContextCuts::ContextCuts(Batch batch, int num_rows, bool decodes, const CutRules& rules)
    : batch_(batch),
      num_rows_(num_rows),
      decodes_(decodes),
      rules_(rules),
      decode_(Choose(Kernel::kDecode, rules.max_partials)),
      prefill_(Choose(Kernel::kPrefill, rules.max_partials - decode_.num_partials)) {}

ContextCuts::Sizes ContextCuts::sizes() const {
  if (!decodes_) {
    return {decode_.num_items, prefill_.num_items, decode_.num_cut_rows + prefill_.num_cut_rows};
  }
  // No piece is under its share of the work, and each context that is cut has at least two.
  const KernelFit& fit = rules_.decode;
  const int most_pieces = fit.max_waves * fit.resident_blocks / rules_.num_kv_heads;
  return {.decode_items = num_rows_ + std::min(most_pieces, kMaxExtraItems),
          .cut_rows = std::min(num_rows_, most_pieces / 2)};
}

int ContextCuts::Write(std::span<const RowPlace> places, Lists lists) const {
  int next_partial = 0;
  int most_rows = 0;
  const auto write = [&](Kernel kernel, const Choice& choice, std::span<AttentionItem> unfilled) {
    ForEachUncutItem(kernel, [&](const AttentionItem& whole) {
      most_rows = std::max(most_rows, whole.num_rows);
      const Pieces pieces(whole.kv_end, choice.piece_tokens, FitOf(kernel));
      for (int row = 0; pieces.count > 1 && row < whole.num_rows; ++row) {
        Append({whole.first_row + row, pieces.count, next_partial + row, whole.num_rows},
               lists.cut_rows);
      }
      for (int i = 0; i < pieces.count; ++i) {
        AttentionItem item = whole;
        item.block_table = places[whole.first_row].block_table;
        item.kv_begin = i * pieces.tokens;
        item.kv_end = std::min(whole.kv_end, item.kv_begin + pieces.tokens);
        if (pieces.count > 1) {
          item.first_partial = next_partial;
          next_partial += item.num_rows;
        }
        Append(item, unfilled);
      }
    });
  };
  write(Kernel::kDecode, decode_, lists.decode);
  write(Kernel::kPrefill, prefill_, lists.prefill);
  return most_rows;
}

}  // namespace cistern::cuda
