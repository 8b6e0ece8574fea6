#include "common/model/memory/worker_memory.h"

#include <algorithm>

#include "common/model/buffer_sizes.h"
#include "common/model/memory/accounting_layout.h"
#include "common/model/memory/bands.h"
#include "common/model/memory/device_needs.h"
#include "common/model/shard.h"
#include "common/step.h"

namespace cistern {
namespace {

void PlaceWeights(const ModelLayout& model, const Capacity& capacity, RegionCursor& cursor,
                  ArenaLayout& arena) {
  for (const Weight& weight : model.weights) {
    arena.weights.push_back(
        weight.kind == WeightKind::kMatrix
            ? cursor.Take(BandsOf(model.spec, weight, capacity).back().input_order.end())
            : cursor.Take(weight.rows, sizeof(float)));
  }
  const ModelSpec& spec = model.spec;
  for (const RopeSpec& rope : spec.ropes) {
    arena.rope_frequencies.push_back(cursor.Take(rope.size / 2, sizeof(float)));
  }
  arena.alibi_slopes = cursor.Take(std::ssize(spec.alibi_slopes), sizeof(float));
  if (spec.normalised_head) {
    const int num_rows = VocabularyShare(spec.vocab_size, capacity.num_ranks);
    arena.head_factors = cursor.Take(RoundUp(num_rows, kMatrixRowAlignment), sizeof(float));
  }
}

int64_t BackendScratchBytes(const ModelLayout& model, const Capacity& capacity) {
  const DeviceNeeds& device = NeedsOf(capacity.device);
  int64_t for_bands = 0;
  for (const Weight& weight : model.weights) {
    if (weight.kind != WeightKind::kMatrix) continue;
    for (const Band& band : BandsOf(model.spec, weight, capacity)) {
      for_bands = std::max(for_bands, device.BandScratchBytes(band, capacity));
    }
  }
  return device.ScratchBytes(model.spec, capacity) + for_bands;
}

// Every matmul of every layer reads `operand` and writes `projected`, so each is sized for the
// widest.
void PlaceActivations(const ModelSpec& spec, const Capacity& capacity, RegionCursor& cursor,
                      ArenaLayout& arena) {
  const int64_t tokens = capacity.max_num_batched_tokens;
  const int operand_bytes = BytesOf(capacity.activation_dtype);
  int widest_input = spec.hidden_size;
  int widest_output = spec.hidden_size;
  int widest_head = 0;
  for (const auto& [attention, mlp] : spec.layers) {
    widest_input = std::max({widest_input, attention.query_size(), mlp.intermediate_size});
    widest_output = std::max({widest_output, attention.qkv_size(), mlp.gate_up_size()});
    widest_head = std::max(widest_head, attention.head_size);
  }
  arena.hidden = cursor.Take(tokens * spec.hidden_size, sizeof(float));
  arena.operand = cursor.Take(tokens * widest_input, operand_bytes);
  arena.projected = cursor.Take(tokens * widest_output, operand_bytes);
  const int64_t angle_bytes = tokens * widest_head * int64_t{sizeof(float)};
  arena.angles = cursor.Take(std::ssize(spec.ropes), RoundUp(angle_bytes, kRegionAlignment));
  arena.activations = cursor.Since(arena.hidden.offset);
}

// The most that a rank puts into one collective: terms of a sum, partial scores, or logits.
int64_t CollectivePartBytes(const ModelSpec& spec, const Capacity& capacity, int tile_rows) {
  if (capacity.num_ranks == 1) return 0;
  constexpr int64_t kFloatBytes = sizeof(float);
  const int64_t row_bytes =
      std::max<int64_t>(spec.hidden_size * kFloatBytes, kMaxPartialScoreBytes);
  return std::max(capacity.max_num_batched_tokens * row_bytes,
                  tile_rows * kFloatBytes * VocabularyShare(spec.vocab_size, capacity.num_ranks));
}

}  // namespace

int64_t KvBlockBytes(const LayerSpec& layer, KvFormat format) {
  return int64_t{2} * layer.mixer.num_kv_heads * kBlockSize *
         HeadBytes(format, layer.mixer.head_size);
}

int64_t KvBlockBytes(const ModelSpec& spec, KvFormat format) {
  int64_t bytes = 0;
  for (const LayerSpec& layer : spec.layers) bytes += KvBlockBytes(layer, format);
  return bytes;
}

ArenaLayout LayOutArena(const ModelLayout& model, const Capacity& capacity) {
  const ModelSpec& spec = model.spec;
  const DeviceNeeds& device = NeedsOf(capacity.device);
  const int tile_rows = device.LogitsTileRows(capacity);

  ArenaLayout arena;
  RegionCursor cursor;
  PlaceWeights(model, capacity, cursor, arena);
  cursor.AlignTo(device.PageBytes());
  PlaceActivations(spec, capacity, cursor, arena);
  arena.logits_tile = cursor.Take(LogitsTileFloats(spec.vocab_size, tile_rows), sizeof(float));
  arena.backend_scratch = cursor.Take(BackendScratchBytes(model, capacity));
  arena.collectives =
      cursor.Take(capacity.num_ranks, CollectivePartBytes(spec, capacity, tile_rows));
  arena.pool_tokens = cursor.Take(capacity.num_blocks, kBlockSize * sizeof(TokenId));
  arena.kv_pool = cursor.Take(capacity.num_blocks, KvBlockBytes(spec, capacity.kv_format));
  cursor.AlignTo(device.PageBytes());
  arena.releasable = cursor.Since(arena.activations.offset);
  return arena;
}

WorkerMemory WorkerMemoryFor(const ModelLayout& model, const Capacity& capacity) {
  const ArenaLayout arena = LayOutArena(model, capacity);
  WorkerMemory memory{.weights = arena.releasable.offset,
                      .kv_cache = arena.kv_pool.bytes,
                      .activations = arena.activations.bytes,
                      .logits_tile = arena.logits_tile.bytes,
                      .collectives = arena.collectives.bytes};
  memory.sampling_scratch = arena.releasable.end() - memory.arena();
  memory.accounting = LayOutAccounting(capacity).size_bytes +
                      (MaxLogprobsPerStep(capacity) * int64_t{sizeof(TokenLogprob)}) +
                      (capacity.max_num_seqs * int64_t{sizeof(ChunkResult)});
  memory.pinned = NeedsOf(capacity.device).PinnedBytes(model.spec, capacity);
  return memory;
}

}  // namespace cistern
