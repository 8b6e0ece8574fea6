// Stands in for the header of this name: what Intel's manual says that the tiles do. Where the real
// unit would fault, this ends the program.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "common/check.h"
#include "tests/kernels/cpu/imitation/units.h"

#define CISTERN_AMX_TARGET

namespace cistern::cpu::amx {

inline constexpr int kTileRows = 16;
inline constexpr int kTileCols = 16;
inline constexpr int kTileRowBytes = 64;
inline constexpr int kTileBytes = 1024;

struct Tile {
  int height = 0;
  int width = 0;
  uint32_t words[kTileRows][kTileCols] = {};
};

inline std::array<Tile, 8>& TilesOfThread() {
  thread_local std::array<Tile, 8> tiles;
  return tiles;
}

inline Tile& Configured(int number) {
  Tile& tile = TilesOfThread().at(number);
  CISTERN_CHECK(tile.height > 0);
  return tile;
}

inline bool AskForTiles() { return imitation::HasAmx(); }

// In words, for each tile.
using TileWidths = std::array<int, 8>;
inline constexpr TileWidths kFullWidths = {16, 16, 16, 16, 16, 16, 16, 16};

class TileShapes {
 public:
  explicit TileShapes(const std::array<int, 8>& heights, const TileWidths& widths = kFullWidths) {
    for (size_t tile = 0; tile < heights.size(); ++tile) {
      CISTERN_CHECK(heights[tile] >= 0 && heights[tile] <= kTileRows);
      CISTERN_CHECK(widths[tile] > 0 && widths[tile] <= kTileCols);
      TilesOfThread()[tile] = {.height = heights[tile], .width = widths[tile]};
    }
  }
  ~TileShapes() { TilesOfThread() = {}; }
  TileShapes(const TileShapes&) = delete;
  TileShapes& operator=(const TileShapes&) = delete;
};

template <int kTile>
void Clear() {
  std::memset(Configured(kTile).words, 0, kTileBytes);
}

template <int kTile>
void Load(const void* from, ptrdiff_t stride_bytes = kTileRowBytes) {
  Tile& tile = Configured(kTile);
  for (int row = 0; row < tile.height; ++row) {
    std::memcpy(tile.words[row], static_cast<const char*>(from) + (row * stride_bytes),
                tile.width * sizeof(uint32_t));
  }
}

template <int kTile>
void Stream(const void* from) {
  Load<kTile>(from);
}

template <int kTile>
void Store(void* to, ptrdiff_t stride_bytes) {
  const Tile& tile = Configured(kTile);
  for (int row = 0; row < tile.height; ++row) {
    std::memcpy(static_cast<char*>(to) + (row * stride_bytes), tile.words[row],
                tile.width * sizeof(uint32_t));
  }
}

// The pairs' first and second halves have a sum each, and both then join the tile's.
inline void AddProduct(Tile& sums, const Tile& left, const Tile& right) {
  CISTERN_CHECK(sums.height == left.height && right.height == left.width &&
                sums.width == right.width);
  for (int row = 0; row < sums.height; ++row) {
    float parts[2][kTileCols] = {};
    for (int k = 0; k < left.width; ++k) {
      for (int half = 0; half < 2; ++half) {
        for (int col = 0; col < kTileCols; ++col) {
          parts[half][col] = imitation::AddProductOfHalves(left.words[row][k], right.words[k][col],
                                                           half, parts[half][col]);
        }
      }
    }
    for (int col = 0; col < kTileCols; ++col) {
      uint32_t& word = sums.words[row][col];
      word = std::bit_cast<uint32_t>(
          imitation::FlushToZero(std::bit_cast<float>(word) + (parts[0][col] + parts[1][col])));
    }
  }
}

template <int kSums, int kLeft, int kRight>
void AddProduct() {
  static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
  AddProduct(Configured(kSums), Configured(kLeft), Configured(kRight));
}

template <int kSums, int kLeft, int kRight>
[[gnu::noinline]] void AddByteProduct() {
  static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
  Tile& sums = Configured(kSums);
  const Tile& left = Configured(kLeft);
  const Tile& right = Configured(kRight);
  CISTERN_CHECK(sums.height == left.height && right.height == left.width &&
                sums.width == right.width);
  for (int row = 0; row < sums.height; ++row) {
    for (int k = 0; k < left.width; ++k) {
      for (int col = 0; col < sums.width; ++col) {
        sums.words[row][col] += imitation::DotOfBytes(right.words[k][col], left.words[row][k]);
      }
    }
  }
}

}  // namespace cistern::cpu::amx
