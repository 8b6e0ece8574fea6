// Intel's matrix unit: eight tiles, each of up to 16 rows of 64 bytes. The compiler's intrinsics
// take only literal tile numbers, and GCC's do not tell the optimiser which memory they touch.
#pragma once

#ifdef __x86_64__

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <cstdint>

// The target attribute for functions that prepare AMX operands: every CPU with AMX has these
// instructions too. Defined only on platforms that may have AMX.
#define CISTERN_AMX_TARGET [[gnu::target("avx512f")]]

namespace cistern::cpu::amx {

inline constexpr int kTileRows = 16;
inline constexpr int kTileCols = 16;  // Of 32-bit words.
inline constexpr int kTileRowBytes = kTileCols * sizeof(uint32_t);
inline constexpr int kTileBytes = kTileRows * kTileRowBytes;

// Whether the CPU has the unit, and Linux lets this process use it from now on.
inline bool AskForTiles() {
  constexpr unsigned kTilesBf16AndInt8 = (1U << 22U) | (1U << 24U) | (1U << 25U);
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kTilesBf16AndInt8) == kTilesBf16AndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// In words, for each tile.
using TileWidths = std::array<int, 8>;
inline constexpr TileWidths kFullWidths = {16, 16, 16, 16, 16, 16, 16, 16};

// Gives the calling thread's tiles these shapes while it lives. A height of 0 leaves a tile
// unused.
class TileShapes {
 public:
  explicit TileShapes(const std::array<int, 8>& heights, const TileWidths& widths = kFullWidths) {
    struct alignas(64) {
      uint8_t palette = 1;
      std::array<uint8_t, 15> reserved{};
      std::array<uint16_t, 16> row_bytes{};
      std::array<uint8_t, 16> rows{};
    } config;
    for (size_t tile = 0; tile < heights.size(); ++tile) {
      config.rows[tile] = static_cast<uint8_t>(heights[tile]);
      config.row_bytes[tile] = heights[tile] == 0 ? 0 : widths[tile] * sizeof(uint32_t);
    }
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  // Tiles in use add 8 KiB to each context switch, and keep an idle core from deep sleep.
  ~TileShapes() { asm volatile("tilerelease"); }
  TileShapes(const TileShapes&) = delete;
  TileShapes& operator=(const TileShapes&) = delete;
};

template <int kTile>
void Clear() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
void Load(const void* from, ptrdiff_t stride_bytes = kTileRowBytes) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2"
               :
               : "r"(from), "r"(stride_bytes), "i"(kTile)
               : "memory");
}

// A load for data that will not be read again soon.
template <int kTile>
void Stream(const void* from) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2"
               :
               : "r"(from), "r"(ptrdiff_t{kTileRowBytes}), "i"(kTile)
               : "memory");
}

template <int kTile>
void Store(void* to, ptrdiff_t stride_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)"
               :
               : "r"(to), "r"(stride_bytes), "i"(kTile)
               : "memory");
}

// Adds left x right to the f32 sums. Each word of the two holds a pair of bf16 numbers.
template <int kSums, int kLeft, int kRight>
void AddProduct() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

// The same for 32-bit integer sums. A word holds four bytes: signed on the left, and unsigned on
// the right.
template <int kSums, int kLeft, int kRight>
void AddByteProduct() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace cistern::cpu::amx

#endif
