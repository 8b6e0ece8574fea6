// The sm_80 instructions that attention is built from. A warp runs each of them together.
//
// A matrix is spread over the warp in tiles of 8 x 8. Lane l holds, of each tile, columns
// 2 * (l % 4) and the next in row l / 4: in one register if they have 16 bits.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/device/numbers.cuh"
#include "kernels/cuda/device/threads.cuh"

namespace cistern::cuda {

// Of a 16 x 16 left operand these are: top left, bottom left, top right, bottom right.
using FourTiles = std::array<uint32_t, 4>;

// 16 x 8 sums: two of the top tile, then two of the bottom one.
using Sums = std::array<float, 4>;

// Where this lane's sum with that index is among them.
__device__ inline int RowOfSum(int index) { return (Lane() / 4) + (index / 2 * 8); }
__device__ inline int ColOfSum(int index) { return (2 * (Lane() % 4)) + (index % 2); }

// sums += a * transpose(b), where b is 8 x 16, in a left and a right tile.
template <typename T>
__device__ void MultiplyAdd(const FourTiles& a, uint32_t b_left, uint32_t b_right, Sums& sums) {
  if constexpr (kIsF16<T>) {  // NOLINT(bugprone-branch-clone): the types differ.
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
  }
}

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Lane l gives the address, in shared memory, of row l % 8 of tile l / 8.
__device__ inline FourTiles LoadTiles(const void* row) {
  FourTiles tiles;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
               : "r"(SharedAddress(row))
               : "memory");
  return tiles;
}

// The same, with each tile transposed.
__device__ inline FourTiles LoadTransposedTiles(const void* row) {
  FourTiles tiles;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
               : "r"(SharedAddress(row))
               : "memory");
  return tiles;
}

// Starts to copy 16 bytes from global to shared memory. Unless `wanted`, it writes zeros and reads
// nothing.
__device__ inline void StartCopy(const void* from, void* to, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(SharedAddress(to)), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)
               : "memory");
}

// The same for four bytes.
__device__ inline void StartWordCopy(const void* from, void* to, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(SharedAddress(to)), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 4 : 0)
               : "memory");
}

// The copies that this thread has started since the last call become a group.
__device__ inline void EndCopyGroup() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last kUnfinished groups. Other threads see them after a barrier.
template <int kUnfinished>
__device__ void AwaitCopyGroups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kUnfinished) : "memory");
}

__device__ inline void FinishCopies() {
  EndCopyGroup();
  AwaitCopyGroups<0>();
}

}  // namespace cistern::cuda
