#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "tests/gpusim/machine/global_memory.h"
#include "tests/gpusim/machine/program.h"
#include "tests/gpusim/machine/shared_memory.h"

namespace cistern::gpusim {

// Bytes of global memory that a kernel's threads loaded and stored.
struct Traffic {
  uint64_t bytes_read = 0;
  uint64_t bytes_written = 0;
  uint64_t busy_blocks = 0;  // Those that wrote something.
};

// What the warps of a launch have in common.
struct Environment {
  const Program& program;
  GlobalMemory& global;
  SharedMemory& shared;
  std::span<std::byte> parameters;
  bool break_mma;
  Traffic traffic;
};

// Lanes of a warp that are at the same instruction.
struct Path {
  int64_t pc;
  LaneMask lanes;
  bool waiting = false;  // For other threads to come.
};

// A thread's cp.async operations that it has not waited for, oldest first.
struct AsyncCopies {
  struct Copy {
    Extent target;
    int64_t group;
  };

  std::vector<Copy> copies;
  int64_t open_group = 0;
};

// 32 threads. Those at the same instruction execute it together, and the ones furthest behind go
// first, which brings lanes together again after a branch.
struct Warp {
  // Starts the lanes at the first instruction.
  void Start(LaneMask lanes);
  // Runs until all lanes have exited, or all that are left wait at one barrier as `paths[0]`.
  void Run();

  SharedMemory::Accessor AsAccessor(LaneMask lanes) const {
    return {lanes, current->location, index};
  }

  Environment* environment = nullptr;
  uint8_t index = 0;
  Row* rows = nullptr;
  LaneMask live = 0;
  std::vector<Path> paths;  // No two are at the same instruction.
  std::vector<std::byte> local_memory;
  std::array<AsyncCopies, kWarpSize> async_copies;
  bool has_async_copies = false;

  // For the report, should the instruction throw.
  const Instruction* current = nullptr;
  int current_lane = 0;
};

// The lanes in which a predicate is true.
inline LaneMask LanesWhere(const Row& predicate) {
  LaneMask lanes = 0;
  for (int i = 0; i < kWarpSize; ++i) lanes |= (predicate.lane[i] & 1) << i;
  return lanes;
}

void Blend(Row& target, const Row& value, LaneMask lanes);

inline void Assign(Row& target, const Row& value, LaneMask lanes) {
  if (lanes == kAllLanes) {
    target = value;
  } else {
    Blend(target, value, lanes);
  }
}

inline Row Broadcast(uint32_t value) {
  Row row;
  for (uint32_t& word : row.lane) word = value;
  return row;
}

}  // namespace cistern::gpusim
