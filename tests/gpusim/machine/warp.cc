#include "tests/gpusim/machine/warp.h"

#include <algorithm>
#include <bit>

#include "tests/gpusim/fault.h"

namespace cistern::gpusim {
namespace {

LaneMask Guarded(const Warp& warp, const Instruction& instruction, LaneMask lanes) {
  if (instruction.guard == kSink) return lanes;
  const LaneMask holds = LanesWhere(warp.rows[instruction.guard]);
  return lanes & (instruction.guard_inverted ? ~holds : holds);
}

void Add(Warp& warp, Path path) {
  if (path.lanes == 0) return;
  for (Path& other : warp.paths) {
    if (other.pc == path.pc) {
      other = {path.pc, other.lanes | path.lanes};
      return;
    }
  }
  warp.paths.push_back(path);
}

// The lanes that a .sync instruction names.
LaneMask Members(Warp& warp, const Instruction& instruction, LaneMask lanes) {
  const Row& masks = warp.rows[instruction.members];
  LaneMask members = 0;
  LaneMask named_themselves = 0;
  for (int i = 0; i < kWarpSize; ++i) {
    members |= masks.lane[i] & -(lanes >> i & 1);
    named_themselves |= masks.lane[i] & 1u << i;
  }
  if (const LaneMask strangers = lanes & ~named_themselves) {
    warp.current_lane = std::countr_zero(strangers);
    Fail(cudaErrorIllegalInstruction, "the thread is not in its own member mask");
  }
  return members;
}

// Executes a control-flow instruction: a branch, an exit or a synchronisation.
void Steer(Warp& warp, const Instruction& instruction, Path path) {
  const LaneMask lanes = Guarded(warp, instruction, path.lanes);
  Add(warp, {path.pc + 1, path.lanes & ~lanes});
  if (lanes == 0) return;
  warp.current = &instruction;
  warp.current_lane = std::countr_zero(lanes);
  if (instruction.flow == Flow::kBranch) {
    Add(warp, {instruction.immediate, lanes});
  } else if (instruction.flow == Flow::kExit) {
    warp.live &= ~lanes;
    for (Path& other : warp.paths) other.waiting = false;
  } else if (instruction.flow == Flow::kWarpSync &&
             (Members(warp, instruction, lanes) & warp.live & ~lanes) == 0) {
    instruction.run(warp, instruction, lanes);
    Add(warp, {path.pc + 1, lanes});
  } else {
    Add(warp, {path.pc, lanes, /*waiting=*/true});
  }
}

// Runs a path until its next control-flow instruction, or until it catches up with another path.
void Advance(Warp& warp, Path path) {
  const std::vector<Instruction>& code = warp.environment->program.code;
  int64_t meeting = std::ssize(code);
  for (const Path& other : warp.paths) {
    if (other.pc > path.pc) meeting = std::min(meeting, other.pc);
  }
  const Instruction* const end = code.data() + meeting;
  const Instruction* instruction = code.data() + path.pc;
  for (; instruction != end && instruction->flow == Flow::kNext; ++instruction) {
    if (const LaneMask lanes = Guarded(warp, *instruction, path.lanes)) {
      warp.current = instruction;
      instruction->run(warp, *instruction, lanes);
    }
  }
  path.pc = instruction - code.data();
  if (instruction == end) {
    Add(warp, path);
  } else {
    Steer(warp, *instruction, path);
  }
}

}  // namespace

void Blend(Row& target, const Row& value, LaneMask lanes) {
  Row blended;
  for (int i = 0; i < kWarpSize; ++i) {
    const uint32_t take = -(lanes >> i & 1);
    blended.lane[i] = (value.lane[i] & take) | (target.lane[i] & ~take);
  }
  target = blended;
}

void Warp::Start(LaneMask lanes) {
  live = lanes;
  paths.assign(1, {0, lanes});
  if (has_async_copies) {
    for (AsyncCopies& thread : async_copies) thread.copies.clear();
    has_async_copies = false;
  }
}

void Warp::Run() {
  for (;;) {
    Path* next = nullptr;
    for (Path& path : paths) {
      if (!path.waiting && (next == nullptr || path.pc < next->pc)) next = &path;
    }
    if (next == nullptr) break;
    const Path path = *next;
    *next = paths.back();
    paths.pop_back();
    Advance(*this, path);
  }
  if (paths.size() > 1) {
    const Program& program = environment->program;
    current = &program.code[paths[0].pc];
    current_lane = std::countr_zero(paths[0].lanes);
    Fail(cudaErrorLaunchFailure, "divergent barrier: lane ", std::countr_zero(paths[1].lanes),
         " waits at ", program.locations[program.code[paths[1].pc].location], " instead");
  }
}

}  // namespace cistern::gpusim
