// The instructions that only compute capability 9.0 has, or that only its kernels use.
//
// A warpgroup is four warps. They multiply together, in the background, each holding 16 rows of the
// left operand and of the sums just as in tensor_cores.cuh. The right operand is in shared memory.
#pragma once

#include <cuda.h>

#include "kernels/cuda/device/tensor_cores.cuh"
#include "kernels/cuda/device/threads.cuh"

namespace cistern::cuda {

inline constexpr int kWarpsPerGroup = 4;
inline constexpr int kGroupThreads = kWarpsPerGroup * kWarpSize;

// This thread's warpgroup. Through a shuffle, the compiler knows that a whole warp has the same.
__device__ inline int UniformGroup() { return __shfl_sync(kAllLanes, Thread() / kGroupThreads, 0); }

// Rows of 64 16-bit numbers in shared memory. Each row's vectors are permuted, so that those of
// eight rows fall in different banks, in the pattern that the tensor cores call a 128-byte swizzle.
template <int kRows>
struct alignas(1024) Panel {
  static constexpr int kCols = 64;
  static constexpr int kVectors = kCols / kVectorSize;

  __device__ uint4* VectorAt(unsigned row, unsigned vector) {
    return &vectors[row][vector ^ (row % 8)];
  }

  // Tells the tensor cores where the panel is, and that each eight rows are 1,024 bytes on.
  __device__ uint64_t Descriptor() const {
    constexpr uint64_t kStride = 1024 / sizeof(uint4);
    constexpr uint64_t kSwizzle = 1;
    return (SharedAddress(vectors) / sizeof(uint4)) | (kStride << 16U) | (kStride << 32U) |
           (kSwizzle << 62U);
  }

  // What to add to the descriptor for the operand that starts here. `row` is a multiple of 8.
  static constexpr int Offset(int row, int col) { return (row * kVectors) + (col / kVectorSize); }

  uint4 vectors[kRows][kVectors];
};

// Whether a product adds along the right operand's rows, 64 x 16, or down its columns, 16 x 64.
enum class Inner : uint8_t { kAlongRows = 0, kDownColumns = 1 };

// NOLINTBEGIN(cppcoreguidelines-macro-usage): an instruction's text must be one literal.
#define CISTERN_SUMS(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define CISTERN_WGMMA(types)                                                                    \
  asm volatile(                                                                                 \
      "{\n.reg .pred add;\nsetp.ne.b32 add, %37, 0;\n"                                          \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." types                                       \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "                      \
      "{%32, %33, %34, %35}, %36, add, 1, 1, %38;\n}"                                           \
      : CISTERN_SUMS(0), CISTERN_SUMS(1), CISTERN_SUMS(2), CISTERN_SUMS(3), CISTERN_SUMS(4),    \
        CISTERN_SUMS(5), CISTERN_SUMS(6), CISTERN_SUMS(7)                                       \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(add ? 1 : 0),   \
        "n"(static_cast<int>(kInner)))
#define CISTERN_SHARED_WGMMA(shape, operands, ...)                                                 \
  if constexpr (kIsF16<T>) {                                                                       \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands ", 1, 1, 1, 0, 0;" \
                 : __VA_ARGS__                                                                     \
                 : "l"(left), "l"(right));                                                         \
  } else {                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands                  \
                 ", 1, 1, 1, 0, 0;"                                                                \
                 : __VA_ARGS__                                                                     \
                 : "l"(left), "l"(right));                                                         \
  }
// NOLINTEND(cppcoreguidelines-macro-usage)

// Starts sums = left * right, or sums += that, for the eight tiles from `sums`.
template <typename T, Inner kInner>
__device__ void StartProduct(const FourTiles& left, uint64_t right, bool add, Sums* sums) {
  if constexpr (kIsF16<T>) {  // NOLINT(bugprone-branch-clone): the types differ.
    CISTERN_WGMMA("f16.f16");
  } else {
    CISTERN_WGMMA("bf16.bf16");
  }
}

// Starts sums += left * transpose(right), for kWidth / 8 tiles from `sums`. Both operands are in
// shared memory: 64 x 16 and kWidth x 16.
template <typename T, int kWidth>
__device__ void StartSharedProduct(uint64_t left, uint64_t right, Sums* sums) {
  // NOLINTBEGIN(bugprone-branch-clone): the instructions differ.
  if constexpr (kWidth == 8) {
    CISTERN_SHARED_WGMMA("m64n8k16", "{%0, %1, %2, %3}, %4, %5", CISTERN_SUMS(0))
  } else if constexpr (kWidth == 16) {
    CISTERN_SHARED_WGMMA("m64n16k16", "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9", CISTERN_SUMS(0),
                         CISTERN_SUMS(1))
  } else {
    static_assert(kWidth == 32);
    CISTERN_SHARED_WGMMA(
        "m64n32k16",
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17",
        CISTERN_SUMS(0), CISTERN_SUMS(1), CISTERN_SUMS(2), CISTERN_SUMS(3))
  }
  // NOLINTEND(bugprone-branch-clone)
}

#undef CISTERN_SHARED_WGMMA
#undef CISTERN_WGMMA
#undef CISTERN_SUMS

// Keeps the compiler from moving a use of these registers past this point.
template <size_t kCount>
__device__ void Pin(std::array<Sums, kCount>& tiles) {
#pragma unroll
  for (size_t i = 0; i < 4 * kCount; ++i) asm volatile("" : "+f"(tiles[i / 4][i % 4])::"memory");
}

template <size_t kCount>
__device__ void Pin(std::array<FourTiles, kCount>& tiles) {
#pragma unroll
  for (size_t i = 0; i < 4 * kCount; ++i) asm volatile("" : "+r"(tiles[i / 4][i % 4])::"memory");
}

// Products are started in batches. A batch sees all that was written to its registers before it.
__device__ inline void OpenBatch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void CloseBatch() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until no more than the last `kUnfinished` batches are under way.
template <int kUnfinished>
__device__ void AwaitBatches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kUnfinished) : "memory");
}

// Lets the tensor cores and the copy engine read what this thread has seen written to shared
// memory.
__device__ inline void ShowToTensorCores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Move registers between the warpgroups of a block. The count is for each thread.
template <int kCount>
__device__ void KeepOnlyRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void TakeRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// In shared memory. A round ends when a set number of threads have arrived, and the next then
// begins.
class Barrier {
 public:
  __device__ void Init(int num_threads) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(this)),
                 "r"(num_threads)
                 : "memory");
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(this)) : "memory");
  }

  // Arrives once the copies that this thread has started are done, and does not wait for that.
  __device__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(SharedAddress(this))
                 : "memory");
  }

  // The round also waits for the copy engine to bring this many bytes.
  __device__ void ArriveAndExpect(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(this)),
        "r"(bytes)
        : "memory");
  }

  // `round` is the current one or the one before.
  __device__ void AwaitEndOf(unsigned round) const {
    asm volatile(
        "{\n.reg .pred done;\nagain:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(SharedAddress(this)),
        "r"(round % 2)
        : "memory");
  }

 private:
  [[maybe_unused]] uint64_t state_;
};

// In shared memory. Parts, which are counted from zero, take its slots in turn.
template <typename Slot, unsigned kNumSlots>
struct Ring {
  static constexpr unsigned kSlots = kNumSlots;

  __device__ void Init(int num_writing_threads, int num_reading_warps) {
    for (unsigned slot = 0; slot < kSlots; ++slot) {
      filled[slot].Init(num_writing_threads);
      drained[slot].Init(num_reading_warps);
    }
  }

  __device__ Slot& SlotOf(unsigned part) { return slots[part % kSlots]; }
  __device__ Barrier& Filled(unsigned part) { return filled[part % kSlots]; }

  // Each writer then arrives at Filled(part).
  __device__ Slot& BeginWriting(unsigned part) {
    if (part >= kSlots) drained[part % kSlots].AwaitEndOf((part / kSlots) - 1);
    return SlotOf(part);
  }

  __device__ const Slot& BeginReading(unsigned part) {
    Filled(part).AwaitEndOf(part / kSlots);
    return SlotOf(part);
  }
  __device__ void EndReading(unsigned part) {
    if (Lane() == 0) drained[part % kSlots].Arrive();
  }

  Slot slots[kSlots];
  Barrier filled[kSlots];
  Barrier drained[kSlots];
};

// For the L2 cache, as the copy engine encodes it.
enum class CachePolicy : uint64_t {
  kNormal = 0x1000000000000000,
  kEvictFirst = 0x12F0000000000000
};

__device__ inline void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Has the copy engine fill a panel from this place in a matrix, and count its bytes at `done`.
template <int kRows>
__device__ void StartPanelCopy(const CUtensorMap& matrix, unsigned row, unsigned col,
                               CachePolicy policy, Panel<kRows>& panel, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(SharedAddress(&panel)),
      "l"(&matrix), "r"(col), "r"(row), "r"(SharedAddress(&done)),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// For another block to read.
__device__ inline void StoreInL2(const Sums& sums, float4* to) {
  asm("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(sums[0]), "f"(sums[1]),
      "f"(sums[2]), "f"(sums[3])
      : "memory");
}

// Counts warps of any block. The last of them sees what the others wrote before they arrived, and
// leaves the count at zero.
__device__ inline bool IsLastWarpToArrive(unsigned& count, unsigned num_warps) {
  unsigned before = 0;
  __syncwarp();
  if (Lane() == 0) {
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(&count), "r"(num_warps - 1)
                 : "memory");
  }
  __syncwarp();
  return __shfl_sync(kAllLanes, before, 0) == num_warps - 1;
}

}  // namespace cistern::cuda
