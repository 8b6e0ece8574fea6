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
  int64_t sampling_scratch = 0;  // The back end's scratch, and the tokens that penalties read.
  int64_t collectives = 0;

  // On the host, whatever the device.
  int64_t accounting = 0;  // Slots, block tables, tokens, a step's inputs and its result.
  int64_t pinned = 0;      // What a GPU copies from and to.

  int64_t arena() const {
    return weights + kv_cache + activations + logits_tile + sampling_scratch + collectives;
  }
  int64_t total() const { return arena() + accounting + pinned; }
};

// Here and below, `model` is one rank's shard.
WorkerMemory WorkerMemoryFor(const ModelLayout& model, const Capacity& capacity);

// The size of one block's keys and values: in one layer, and in all layers together.
int64_t KvBlockBytes(const LayerSpec& layer, KvFormat format);
int64_t KvBlockBytes(const ModelSpec& spec, KvFormat format);

// Where each buffer that ops touch lies in the arena.
struct ArenaLayout {
  std::vector<Region> weights;           // Parallel to ModelLayout::weights.
  std::vector<Region> rope_frequencies;  // Parallel to ModelSpec::ropes.
  Region alibi_slopes;
  Region head_factors;  // For a normalised head.

  // The whole pages at the arena's end that hold every region below. Sleep returns them to the
  // system.
  Region releasable;
  Region activations;  // Covers the next four regions.
  Region hidden;
  Region operand;
  Region projected;
  Region angles;  // Cosines and sines, in a part of equal size for each RoPE.
  Region logits_tile;
  Region backend_scratch;
  Region collectives;  // A part of equal size for each rank. Empty if there is one rank.
  Region pool_tokens;  // The token at each position of each block.
  Region kv_pool;  // All the blocks of the first layer, then all those of the second, and so on.
};

ArenaLayout LayOutArena(const ModelLayout& model, const Capacity& capacity);

}  // namespace cistern
