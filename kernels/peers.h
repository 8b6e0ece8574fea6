#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "common/check.h"
#include "kernels/views.h"

namespace cistern {

// The token ids that one rank's rows of a vocabulary matrix cover.
struct TokenRange {
  constexpr bool Contains(TokenId token) const { return token >= first && token < first + count; }

  TokenId first = 0;
  int count = 0;
};

constexpr int VocabSizeOf(const Matrix& matrix) {
  return matrix.whole_rows == 0 ? matrix.rows : matrix.whole_rows;
}

constexpr TokenRange TokensOfRank(const Matrix& matrix, int rank) {
  const TokenId first = rank * matrix.rows;
  return {first, std::min(matrix.rows, VocabSizeOf(matrix) - first)};
}

// A back end's rank, the number of ranks, and the buffer through which they exchange data.
struct Peers {
  bool alone() const { return num_ranks == 1; }

  // The start of the buffer, as `count` items from each rank in turn.
  template <typename T>
  std::span<T> Parts(size_t count) const {
    CISTERN_CHECK(num_ranks * count * sizeof(T) <= buffer.size());
    return {reinterpret_cast<T*>(buffer.data()), num_ranks * count};
  }

  template <typename T>
  std::span<T> OwnPart(size_t count) const {
    return Parts<T>(count).subspan(rank * count, count);
  }

  int rank = 0;
  int num_ranks = 1;
  std::span<std::byte> buffer;  // In the arena. Nothing is kept in it between ops.
};

}  // namespace cistern
