#include "common/model/worker_memory.h"

#include <algorithm>

#include "common/model/buffer_sizes.h"
#include "common/model/cuda_memory.h"
#include "common/model/shard.h"
#include "common/step.h"

namespace cistern {
namespace {

constexpr int64_t kHostPageBytes = 64 * kKiB;  // The largest base page that Linux is built with.

void PlaceWeights(const ModelLayout& model, const Capacity& capacity, RegionCursor& cursor,
                  ArenaLayout& arena) {
  for (const Weight& weight : model.weights) {
    arena.weights.push_back(weight.kind == WeightKind::kMatrix
                                ? cursor.Take(PackedMatrixBytes(weight.rows, weight.cols,
                                                                FormatInMemory(weight, capacity)))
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

// Every matmul of a layer reads `operand` and writes `projected`.
void PlaceActivations(const ModelSpec& spec, const Capacity& capacity, RegionCursor& cursor,
                      ArenaLayout& arena) {
  const int64_t tokens = capacity.max_num_batched_tokens;
  const int operand_bytes = BytesOf(capacity.activation_dtype);
  const int widest_input = std::max({spec.hidden_size, spec.query_size(), spec.intermediate_size});
  const int widest_output = std::max({spec.hidden_size, spec.qkv_size(), spec.gate_up_size()});
  arena.hidden = cursor.Take(tokens * spec.hidden_size, sizeof(float));
  arena.operand = cursor.Take(tokens * widest_input, operand_bytes);
  arena.projected = cursor.Take(tokens * widest_output, operand_bytes);
  const int64_t angle_bytes = tokens * spec.head_size * int64_t{sizeof(float)};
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

int64_t KvBlockBytes(const ModelSpec& spec, KvFormat format) {
  return int64_t{2} * spec.num_layers * spec.num_kv_heads * kBlockSize *
         HeadBytes(format, spec.head_size);
}

StorageFormat FormatInMemory(const Weight& weight, const Capacity& capacity) {
  if (weight.kind != WeightKind::kMatrix) return weight.format;
  switch (weight.format) {
    case StorageFormat::kBf16:
    case StorageFormat::kF16:
    case StorageFormat::kF32:
      if (capacity.device == DeviceKind::kCuda) return StorageFormatOf(capacity.activation_dtype);
      return capacity.cpu_arithmetic == CpuArithmetic::kBf16 ? StorageFormat::kBf16 : weight.format;
  }
  std::abort();
}

// A row is scored or sampled, never both.
int64_t MaxLogprobsPerStep(const Capacity& capacity) {
  return int64_t{capacity.max_num_batched_tokens} * LogprobsPerPosition(kMaxTopLogprobs);
}

ArenaLayout LayOutArena(const ModelLayout& model, const Capacity& capacity) {
  const ModelSpec& spec = model.spec;
  const bool cuda = capacity.device == DeviceKind::kCuda;
  const int64_t page_bytes = cuda ? kCudaPageBytes : kHostPageBytes;
  const int tile_rows = cuda ? CudaLogitsTileRows(capacity) : kLogitsTileRows;

  ArenaLayout arena;
  RegionCursor cursor;
  PlaceWeights(model, capacity, cursor, arena);
  cursor.AlignTo(page_bytes);
  PlaceActivations(spec, capacity, cursor, arena);
  arena.logits_tile = cursor.Take(LogitsTileFloats(spec.vocab_size, tile_rows), sizeof(float));
  arena.backend_scratch =
      cursor.Take(cuda ? LayOutCudaScratch(spec, capacity).size_bytes()
                       : capacity.num_threads * ThreadScratchBytes(spec.vocab_size));
  arena.collectives =
      cursor.Take(capacity.num_ranks, CollectivePartBytes(spec, capacity, tile_rows));
  arena.pool_tokens = cursor.Take(capacity.num_blocks, kBlockSize * sizeof(TokenId));
  arena.kv_pool = cursor.Take(capacity.num_blocks, KvBlockBytes(spec, capacity.kv_format));
  cursor.AlignTo(page_bytes);
  arena.releasable = cursor.Since(arena.activations.offset);
  return arena;
}

BooksLayout LayOutBooks(const Capacity& capacity) {
  BooksLayout books;
  RegionCursor cursor;
  const int64_t slots = capacity.num_slots();
  books.slots = cursor.Take(slots, kSlotBytes);
  books.slot_index = cursor.Take(slots, kSlotIndexEntryBytes);
  books.block_tables = cursor.Take(slots * BlocksFor(capacity.max_model_len), sizeof(BlockId));
  books.logit_biases = cursor.Take(slots * kMaxLogitBiases, sizeof(LogitBias));
  books.stop_tokens = cursor.Take(slots * kMaxStopTokens, sizeof(TokenId));

  books.block_books = cursor.Take(capacity.num_blocks, kBlockBookBytes);
  books.block_tokens = cursor.Take(capacity.num_blocks, kBlockSize * sizeof(TokenId));

  const int sequences = capacity.max_num_seqs;
  books.step_slots = cursor.Take(sequences, sizeof(void*));
  books.batch = cursor.Take(sequences, kBatchSequenceBytes);
  books.sampled_rows = cursor.Take(sequences, sizeof(int));
  books.sample_requests = cursor.Take(sequences, kSampleRowBytes);

  const int tokens = capacity.max_num_batched_tokens;
  books.step_tokens = cursor.Take(tokens, sizeof(TokenId));
  books.scored_rows = cursor.Take(tokens, sizeof(int));
  books.score_requests = cursor.Take(tokens, kScoreRowBytes);
  books.row_logprobs = cursor.Take(tokens, kRowLogprobsBytes);

  books.size_bytes = RoundUp(cursor.offset(), kHostPageBytes);
  return books;
}

WorkerMemory WorkerMemoryFor(const ModelLayout& model, const Capacity& capacity) {
  const ArenaLayout arena = LayOutArena(model, capacity);
  WorkerMemory memory{.weights = arena.releasable.offset,
                      .kv_cache = arena.kv_pool.bytes,
                      .activations = arena.activations.bytes,
                      .logits_tile = arena.logits_tile.bytes,
                      .collectives = arena.collectives.bytes};
  memory.sampling_scratch = arena.releasable.end() - memory.arena();
  memory.sequence_books = LayOutBooks(capacity).size_bytes +
                          (MaxLogprobsPerStep(capacity) * int64_t{sizeof(TokenLogprob)}) +
                          (capacity.max_num_seqs * int64_t{sizeof(ChunkResult)});
  if (capacity.device == DeviceKind::kCuda) {
    memory.pinned = CudaPinnedBytes(LayOutCudaScratch(model.spec, capacity));
  }
  return memory;
}

}  // namespace cistern
