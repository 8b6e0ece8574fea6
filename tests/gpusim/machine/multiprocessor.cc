#include "tests/gpusim/machine/multiprocessor.h"

#include <algorithm>
#include <bit>
#include <string>

#include "tests/gpusim/fault.h"

namespace cistern::gpusim {
namespace {

std::string Coordinates(const Warp& warp, Reg x) {
  const auto axis = [&](int i) { return warp.rows[x + i].lane[warp.current_lane]; };
  return Cat("(", axis(0), ",", axis(1), ",", axis(2), ")");
}

void SetVector(Warp& warp, Reg x, const Dimensions& value) {
  for (int i = 0; i < 3; ++i) warp.rows[x + i] = Broadcast(value[i]);
}

}  // namespace

Traffic Multiprocessor::Run(const Program& program, Launch launch) {
  Environment environment{program, global_, shared_, launch.parameters, break_mma_};
  shared_.BeginLaunch(program, launch.dynamic_shared_bytes);
  PrepareWarps(environment, launch);
  const uint32_t num_threads = launch.block[0] * launch.block[1] * launch.block[2];
  try {
    for (uint32_t z = 0; z < launch.grid[2]; ++z) {
      for (uint32_t y = 0; y < launch.grid[1]; ++y) {
        for (uint32_t x = 0; x < launch.grid[0]; ++x) {
          const uint64_t written = environment.traffic.bytes_written;
          RunBlock({x, y, z}, num_threads);
          if (environment.traffic.bytes_written > written) ++environment.traffic.busy_blocks;
        }
      }
    }
  } catch (const Fault& fault) {
    Fail(fault.code, program.locations[running_->current->location], ", block ",
         Coordinates(*running_, kBlockIndex), ", thread ", Coordinates(*running_, kThreadIndex),
         ": ", fault.message);
  }
  return environment.traffic;
}

void Multiprocessor::PrepareWarps(Environment& environment, const Launch& launch) {
  const Program& program = environment.program;
  const auto [width, height, depth] = launch.block;
  warps_ = std::span(all_warps_).first(RoundUp(width * height * depth, kWarpSize) / kWarpSize);
  rows_.resize(std::max(rows_.size(), warps_.size() * program.num_rows));
  for (size_t index = 0; index < warps_.size(); ++index) {
    Warp& warp = warps_[index];
    warp.environment = &environment;
    warp.index = index;
    warp.rows = &rows_[index * program.num_rows];
    warp.local_memory.resize(size_t{kWarpSize} * program.local_bytes);
    for (const auto [reg, value] : program.constants) {
      warp.rows[reg] = Broadcast(value);
      warp.rows[reg + 1] = Broadcast(value >> 32);
    }
    SetVector(warp, kBlockSize, launch.block);
    SetVector(warp, kGridSize, launch.grid);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const uint32_t thread = index * kWarpSize + lane;
      warp.rows[kLaneIndex].lane[lane] = lane;
      warp.rows[kThreadIndex].lane[lane] = thread % width;
      warp.rows[kThreadIndex + 1].lane[lane] = thread / width % height;
      warp.rows[kThreadIndex + 2].lane[lane] = thread / width / height;
    }
  }
}

void Multiprocessor::RunBlock(const Dimensions& index, uint32_t num_threads) {
  shared_.BeginBlock();
  for (Warp& warp : warps_) {
    const uint32_t num_lanes = std::min<uint32_t>(kWarpSize, num_threads - warp.index * kWarpSize);
    SetVector(warp, kBlockIndex, index);
    warp.Start(kAllLanes >> (kWarpSize - num_lanes));
  }
  do {
    for (Warp& warp : warps_) {
      running_ = &warp;
      warp.Run();
    }
  } while (PassBarrier());
}

bool Multiprocessor::PassBarrier() {
  const Instruction* barrier = nullptr;
  uint32_t num_waiting = 0;
  uint32_t num_true = 0;
  for (Warp& warp : warps_) {
    if (warp.live == 0) continue;
    const Program& program = warp.environment->program;
    running_ = &warp;
    warp.current = &program.code[warp.paths[0].pc];
    warp.current_lane = std::countr_zero(warp.live);
    if (barrier != nullptr && barrier != warp.current) {
      Fail(cudaErrorLaunchFailure, "divergent barrier: another warp waits at ",
           program.locations[barrier->location], " instead");
    }
    barrier = warp.current;
    num_waiting += std::popcount(warp.live);
    num_true += std::popcount(warp.live & LanesWhere(warp.rows[barrier->sources[0]]));
  }
  if (barrier == nullptr) return false;

  const auto reduction = static_cast<Reduction>(barrier->immediate);
  const uint32_t result = reduction == Reduction::kAnd  ? num_true == num_waiting
                          : reduction == Reduction::kOr ? num_true > 0
                                                        : num_true;
  for (Warp& warp : warps_) {
    if (warp.live == 0) continue;
    warp.rows[barrier->results[0]] = Broadcast(result);
    warp.paths[0] = {warp.paths[0].pc + 1, warp.live};
  }
  shared_.SyncBlock();
  return true;
}

}  // namespace cistern::gpusim
