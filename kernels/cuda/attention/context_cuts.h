// Divides a batch's attention into items. A few rows on a long context would keep only a few
// multiprocessors busy, so such a context is cut into pieces that are computed side by side.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/cuda/batch_plan.h"
#include "kernels/views.h"

namespace cistern::cuda {

// How one attention kernel fills one GPU.
struct KernelFit {
  int queries_per_block = 1;
  int tile_tokens = 1;       // A piece is a whole number of tiles.
  int min_piece_tokens = 1;  // A shorter one would spend too much on its queries and its result.
  int resident_blocks = 1;   // How many blocks the GPU runs at once: one wave.
  int max_waves = 0;         // How many waves cutting may aim for. With none, nothing is cut.
};

struct CutRules {
  int num_kv_heads = 1;
  int group_size = 1;    // Query heads for each KV head.
  int max_partials = 0;  // How many rows' partial results the buffer holds.
  KernelFit decode;
  KernelFit prefill;
};

// The cuts of one batch, which must outlive them. They depend on nothing but it and the rules.
class ContextCuts {
 public:
  struct Sizes {
    int decode_items = 0;
    int prefill_items = 0;
    int cut_rows = 0;
  };

  struct Lists {
    std::span<AttentionItem> decode;
    std::span<AttentionItem> prefill;
    std::span<CutRow> cut_rows;
  };

  // `num_rows` includes the padding. If the step `decodes`, each row is a sequence or padding.
  ContextCuts(Batch batch, int num_rows, bool decodes, const CutRules& rules);

  // For a step that decodes, these depend only on its number of rows.
  Sizes sizes() const;

  // `places` is filled in. Writes the start of each list, and returns the most rows in one of
  // prefill's items.
  int Write(std::span<const RowPlace> places, Lists lists) const;

 private:
  // The result of cutting one kernel's contexts into pieces of at least `piece_tokens`.
  struct Choice {
    int piece_tokens = kWholeContext;
    int num_items = 0;
    int num_extra_items = 0;
    int num_cut_rows = 0;
    int num_partials = 0;
    int64_t work = 0;  // The tokens that all the blocks read.
    int64_t time = 0;  // An estimate, in tokens that one block reads.
  };

  enum class Kernel : bool { kDecode, kPrefill };

  const KernelFit& FitOf(Kernel kernel) const;
  template <typename Visit>
  void ForEachUncutItem(Kernel kernel, const Visit& visit) const;
  Choice Try(Kernel kernel, int piece_tokens) const;
  Choice Choose(Kernel kernel, int max_partials) const;

  Batch batch_;
  int num_rows_;
  bool decodes_;
  CutRules rules_;
  Choice decode_;
  Choice prefill_;
};

}  // namespace cistern::cuda
