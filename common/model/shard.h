// How tensor parallelism divides a model among ranks.
#pragma once

#include "common/model/checkpoint.h"
#include "common/status.h"

namespace cistern {

// One rank's part of a model. Its spec has only the rank's heads and MLP columns, but still the
// whole vocabulary, and its weights are slices of the same files. Fails, for every rank alike, if
// some rank would have nothing to do. Fails for this rank if its columns would cut a quantised run.
//
// - KV heads are divided together with their query groups, so some ranks may have one more. With
//   more ranks than KV heads, each is copied to several ranks, which divide its group.
// - A matrix over the vocabulary has VocabularyShare() rows on every rank, the last one's ending in
//   zeros.
// - A bias on a sum that the ranks add up is on rank 0 alone.
absl::StatusOr<ModelLayout> ShardOf(const ModelLayout& model, int rank, int num_ranks);

// Rank r has the tokens from r times this.
int VocabularyShare(int vocab_size, int num_ranks);

}  // namespace cistern
