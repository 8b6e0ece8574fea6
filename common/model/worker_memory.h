// Every byte of a worker that grows with the model or the capacity. The scheduler's memory plan and
// the worker's arena both come from here, so they cannot disagree.
#pragma once

#include <cstdint>
#include <vector>

#include "common/capacity.h"
#include "common/model/checkpoint.h"
#include "common/model/region.h"

namespace cistern {

// In bytes. The total never falls when a number in the capacity rises.
struct WorkerMemory {
  // The arena, which is on the device.
  int64_t weights = 0;
  int64_t kv_cache = 0;  // num_blocks * KvBlockBytes().
  int64_t activations = 0;
  int64_t logits_tile = 0;
  int64_t sampling_scratch = 0;  // The back end's working room, and the tokens that penalties read.
  int64_t collectives = 0;

  // On the host, whatever the device.
  int64_t sequence_books = 0;  // Slots, block tables, tokens, a step's inputs and its result.
  int64_t pinned = 0;          // What a GPU copies from and to.

  int64_t arena() const {
    return weights + kv_cache + activations + logits_tile + sampling_scratch + collectives;
  }
  int64_t total() const { return arena() + sequence_books + pinned; }
};

// Here and below, `model` is one rank's shard.
WorkerMemory WorkerMemoryFor(const ModelLayout& model, const Capacity& capacity);

// One block's keys and values, in all layers.
int64_t KvBlockBytes(const ModelSpec& spec, KvFormat format);

// The format that a worker keeps a weight in.
StorageFormat FormatInMemory(const Weight& weight, const Capacity& capacity);

// Where each buffer that ops touch lies in the arena.
struct ArenaLayout {
  std::vector<Region> weights;           // Parallel to ModelLayout::weights.
  std::vector<Region> rope_frequencies;  // Parallel to ModelSpec::ropes.
  Region alibi_slopes;
  Region head_factors;  // For a normalised head.

  // Whole pages at the arena's end, which hold all that follows. Sleep returns them to the system.
  Region releasable;
  Region activations;  // The next four.
  Region hidden;
  Region operand;
  Region projected;
  Region angles;  // An equal part for each RoPE.
  Region logits_tile;
  Region backend_scratch;
  Region collectives;  // An equal part for each rank, if there is more than one.
  Region pool_tokens;
  Region kv_pool;
};

ArenaLayout LayOutArena(const ModelLayout& model, const Capacity& capacity);

// Where each of the worker's records lies in its books, which are on the host.
struct BooksLayout {
  // An entry for each slot.
  Region slots;
  Region slot_index;
  Region block_tables;
  Region logit_biases;
  Region stop_tokens;

  // An entry for each block.
  Region block_books;
  Region block_tokens;

  // An entry for each sequence of a step.
  Region step_slots;
  Region batch;
  Region sampled_rows;
  Region sample_requests;

  // An entry for each token of a step.
  Region step_tokens;
  Region scored_rows;
  Region score_requests;
  Region row_logprobs;

  int64_t size_bytes = 0;  // Whole pages.
};

BooksLayout LayOutBooks(const Capacity& capacity);

// The room for a step's StepResult, which is all that a worker reserves outside those two.
int64_t MaxLogprobsPerStep(const Capacity& capacity);

// The sizes of the worker's own types, which this folder cannot see. It asserts each of them.
inline constexpr int kSlotBytes = 128;
inline constexpr int kSlotIndexEntryBytes = 16;
inline constexpr int kBlockBookBytes = 16;
inline constexpr int kBatchSequenceBytes = 24;
inline constexpr int kSampleRowBytes = 96;
inline constexpr int kScoreRowBytes = 8;
inline constexpr int kRowLogprobsBytes = 172;

}  // namespace cistern
