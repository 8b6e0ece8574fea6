// Buffer sizes that the memory plan guarantees a back end. How it lays them out is up to it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/quant_format.h"
#include "common/storage_format.h"
#include "common/units.h"

namespace cistern {

// A back end may pad a matrix to a multiple of this many rows.
inline constexpr int kMatrixRowAlignment = 32;

constexpr int64_t PackedMatrixBytes(int64_t rows, int cols, StorageFormat format,
                                    const QuantFormat& quant = {}) {
  return RoundUp<int64_t>(rows, kMatrixRowAlignment) * (format == StorageFormat::kQuantized
                                                            ? PackedRowBytes(quant, cols)
                                                            : BytesOf(format, cols));
}

// Sampling needs whole rows of logits, and the CPU takes them this many at a time.
inline constexpr int kLogitsTileRows = 24;

constexpr int64_t LogitsTileFloats(int64_t vocab_size, int rows = kLogitsTileRows) {
  return rows * RoundUp<int64_t>(vocab_size, kMatrixRowAlignment);
}

// The most that one rank sends the others about a row that it scores.
inline constexpr int kMaxPartialScoreBytes = 256;

// The CPU back end's threads combine results in a shared buffer, of this size for each thread.
inline constexpr int64_t kSharedScratchBytes = 64 * kKiB;

// The smallest private scratch of a thread: enough for the tiles of attention and of scoring.
inline constexpr int64_t kMinPrivateScratchBytes = 240 * kKiB;

// Scratch memory for each of the CPU back end's threads. To sample a row takes two floats for each
// token and one for each run of tokens.
constexpr int64_t ThreadScratchBytes(int64_t vocab_size) {
  const int64_t tokens = RoundUp<int64_t>(vocab_size, 2048);
  return kSharedScratchBytes + std::max(kMinPrivateScratchBytes, (8 * tokens) + (tokens / 32));
}

}  // namespace cistern
