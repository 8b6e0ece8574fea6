// A kernel, decoded into the form that a warp executes.

#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <vector>

namespace cistern::gpusim {

inline constexpr int kWarpSize = 32;

using LaneMask = uint32_t;
inline constexpr LaneMask kAllLanes = ~LaneMask{0};

// One 32-bit word for each lane of a warp. A 64-bit register is two rows, low words first. A
// predicate is 0 or 1. Above a register of 8 or 16 bits, the bits mean nothing.
struct alignas(64) Row {
  uint32_t lane[kWarpSize];
};

// The index of a register's first row.
using Reg = uint32_t;

// The rows that every program starts with. A vector's constant names its x row; y and z follow.
inline constexpr Reg kSink = 0;  // Two rows that nothing reads.
inline constexpr Reg kThreadIndex = 2;
inline constexpr Reg kBlockSize = 5;
inline constexpr Reg kBlockIndex = 8;
inline constexpr Reg kGridSize = 11;
inline constexpr Reg kLaneIndex = 14;
inline constexpr Reg kFirstFreeRow = 15;

// Where the state spaces lie among generic addresses. Each window is 4 GiB.
inline constexpr uint64_t kSharedWindow = 0x1000'0000'0000;
inline constexpr uint64_t kLocalWindow = 0x1001'0000'0000;
inline constexpr uint64_t kParameterWindow = 0x1002'0000'0000;

struct Instruction;
struct Warp;

// Executes an instruction for the given lanes, of which there is at least one.
using Handler = void (*)(Warp&, const Instruction&, LaneMask);

enum class Flow : uint8_t {
  kNext,
  kBranch,  // To the instruction whose index is `immediate`.
  kExit,
  kWarpSync,  // Runs once all live lanes in `members` have come.
  kBarrier,   // Waits for the block. `immediate` is a Reduction of sources[0].
};

enum class Reduction : uint8_t { kNone, kAnd, kOr, kCount };

struct Instruction {
  Handler run = nullptr;
  Flow flow = Flow::kNext;
  bool guard_inverted = false;
  uint16_t location = 0;  // In Program::locations.
  Reg guard = kSink;      // kSink if there is none.
  std::array<Reg, 4> results{};
  std::array<Reg, 10> sources{};
  Reg members = kSink;
  int64_t immediate = 0;      // An address's offset, or what else the handler needs to know.
  Handler wrapped = nullptr;  // What `run` calls, if it only sets a rounding mode.
};

struct Extent {
  uint32_t offset = 0;
  uint32_t size = 0;
};

struct Program {
  struct Constant {
    Reg reg;
    uint64_t value;
  };

  std::vector<Instruction> code;
  std::vector<std::string> locations = {"an unknown line"};
  std::vector<Constant> constants;
  Reg num_rows = kFirstFreeRow;

  std::vector<Extent> parameters;
  uint32_t parameter_bytes = 0;
  uint32_t local_bytes = 0;
  uint32_t max_threads = 1024;

  // Shared variables have gaps between them, so that running off the end of one is seen.
  std::vector<Extent> shared_variables;
  uint32_t static_shared_bytes = 0;  // Without the gaps.
  uint32_t dynamic_shared_offset = 0;
};

template <typename Visit>
void ForEachLane(LaneMask lanes, Visit visit) {
  for (; lanes != 0; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

inline uint64_t RoundUp(uint64_t value, uint64_t step) { return (value + step - 1) / step * step; }

}  // namespace cistern::gpusim
