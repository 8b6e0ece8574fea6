// A number for each token of the vocabulary, which one block reads together.
#pragma once

#include <cstdint>

#include "kernels/cuda/device/numbers.cuh"
#include "kernels/cuda/device/threads.cuh"

namespace cistern::cuda {

// A score and its token in one integer: a higher score gives a larger key, and so does a lower id
// among equal scores. Keys are distinct and never zero.
using SortKey = uint64_t;
inline constexpr unsigned kTokenBits = 23;
inline constexpr unsigned kSortKeyBits = 32 + kTokenBits;
inline constexpr uint32_t kTokenMask = (1U << kTokenBits) - 1;
inline constexpr uint32_t kSignBit = 1U << 31U;

__device__ inline SortKey SortKeyOf(float score, TokenId token) {
  const uint32_t bits = __float_as_uint(score == 0 ? 0 : score);  // Both zeros are one score.
  const uint32_t ordered = (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
  return (SortKey{ordered} << kTokenBits) | (kTokenMask - token);
}

__device__ inline TokenId TokenOf(SortKey key) {
  return static_cast<TokenId>(kTokenMask - (key & kTokenMask));
}

__device__ inline float ScoreOf(SortKey key) {
  const auto ordered = static_cast<uint32_t>(key >> kTokenBits);
  return __uint_as_float((ordered & kSignBit) != 0 ? ordered & ~kSignBit : ~ordered);
}

// The threads take turns at runs of four tokens, which are each thread's own.
struct ScoreRowView {
  static constexpr int kRun = 4;
  static constexpr int kRunsAtOnce = 4;

  // Calls visit(score, token) for this thread's own tokens, in order.
  template <typename Visit>
  __device__ void ForOwn(const Visit& visit) const {
    const int stride = NumThreads() * kRun;
    TokenId first = Thread() * kRun;
    // One multiprocessor reads the whole row, so its loads must overlap.
    for (; first + ((kRunsAtOnce - 1) * stride) + kRun <= vocab_size;
         first += kRunsAtOnce * stride) {
      std::array<float4, kRunsAtOnce> runs;
#pragma unroll
      for (int i = 0; i < kRunsAtOnce; ++i) {
        runs[i] = *reinterpret_cast<const float4*>(scores + first + (i * stride));
      }
#pragma unroll
      for (int i = 0; i < kRunsAtOnce; ++i) {
        const TokenId token = first + (i * stride);
        visit(runs[i].x, token);
        visit(runs[i].y, token + 1);
        visit(runs[i].z, token + 2);
        visit(runs[i].w, token + 3);
      }
    }
#pragma unroll 1
    for (; first < vocab_size; first += stride) {
#pragma unroll
      for (TokenId token = first; token < first + kRun; ++token) {
        if (token < vocab_size) visit(scores[token], token);
      }
    }
  }

  __device__ SortKey BestOwn() const {
    SortKey best = 0;
    ForOwn([&](float score, TokenId token) { best = Larger()(best, SortKeyOf(score, token)); });
    return best;
  }

  __device__ static int OwnerOf(TokenId token) { return token / kRun % NumThreads(); }

  // The next best key of the thread that owns `taken`. The whole block searches, so each thread
  // makes one load.
  __device__ SortKey NextOfOwner(SortKey taken) const {
    const int owner = OwnerOf(TokenOf(taken));
    SortKey best = 0;
    for (int i = Thread();; i += NumThreads()) {
      const TokenId token = (((i / kRun * NumThreads()) + owner) * kRun) + (i % kRun);
      if (token >= vocab_size) break;
      const SortKey key = SortKeyOf(scores[token], token);
      if (key < taken) best = Larger()(best, key);
    }
    return BlockReduce(best, Larger());
  }

  const float* scores = nullptr;  // Padded to a whole run.
  int vocab_size = 0;
};

}  // namespace cistern::cuda
