#include "tests/gpusim/machine/shared_memory.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "tests/gpusim/fault.h"

namespace cistern::gpusim {
namespace {

[[noreturn]] void Report(cudaError_t code, const char* problem, Access access, uint32_t address) {
  Fail(code, problem, " shared ", NameOf(access), " at ", Hex(address));
}

}  // namespace

void SharedMemory::BeginLaunch(const Program& program, uint32_t dynamic_bytes) {
  program_ = &program;
  // Accesses from earlier launches are too old to race, so they are cleared only before the clock
  // wraps.
  if (now_ >= 1u << 31) {
    now_ = 0;
    cells_.clear();
    warps_.clear();
  }
  const size_t size = RoundUp(program.dynamic_shared_offset + dynamic_bytes, kLineBytes);
  bytes_.resize(std::max(bytes_.size(), size));
  cells_.resize(bytes_.size());
  warps_.resize(kWarpSize);
  num_lines_ = size / kLineBytes;
  lines_.assign(num_lines_, Line());

  const auto allow = [&](Extent extent) {
    const uint32_t end = extent.offset + extent.size;
    for (uint32_t at = extent.offset; at < end;) {
      const uint32_t count = std::min(end - at, kLineBytes - at % kLineBytes);
      lines_[at / kLineBytes].valid |= ((1u << count) - 1) << at % kLineBytes;
      at += count;
    }
  };
  for (const Extent variable : program.shared_variables) allow(variable);
  allow({program.dynamic_shared_offset, dynamic_bytes});
}

void SharedMemory::SyncWarp(int warp, LaneMask lanes, bool whole_warp) {
  ++now_;
  if (whole_warp) {
    warps_[warp].all = now_;
    return;
  }
  ForEachLane(lanes,
              [&](int a) { ForEachLane(lanes, [&](int b) { warps_[warp].pairs[a][b] = now_; }); });
}

template <typename Visit>
void SharedMemory::ForEachCell(uint32_t address, uint32_t size, Access access, Visit visit) {
  if ((address & (size - 1)) != 0) {
    Report(cudaErrorMisalignedAddress, "misaligned", access, address);
  }
  if (!IsValid(address, size)) Report(cudaErrorIllegalAddress, "out-of-bounds", access, address);
  const uint32_t index = address / kLineBytes;
  if (size < lines_[index].cell_bytes) Split(index, size);
  const uint32_t step = lines_[index].cell_bytes;
  for (uint32_t at = address; at < address + size; at += step) visit(CellAt(at));
}

void SharedMemory::Split(uint32_t line_index, uint32_t cell_bytes) {
  Line& line = lines_[line_index];
  const uint32_t start = line_index * kLineBytes;
  for (uint32_t at = 0; at < kLineBytes; at += cell_bytes) {
    CellAt(start + at) = CellAt(start + (at & -line.cell_bytes));
  }
  line.cell_bytes = cell_bytes;
}

inline bool SharedMemory::HappenedBefore(const History& history, Accessor who) const {
  if (history.time < barrier_passed_) return true;
  if (history.warp != who.warp) return false;
  const WarpClock& clock = warps_[who.warp];
  if (history.time < clock.all) return true;
  bool ordered = true;
  ForEachLane(history.lanes, [&](int a) {
    ForEachLane(who.lanes, [&](int b) { ordered &= a == b || history.time < clock.pairs[a][b]; });
  });
  return ordered;
}

inline void SharedMemory::CheckLastWrite(const Cell& cell, uint32_t address, Access access,
                                         Accessor who) const {
  if (cell.writes.time < block_began_) {
    if (access == Access::kWrite) return;
    Report(cudaErrorIllegalAddress, "unwritten memory in a", access, address);
  }
  if (cell.writes.kind == Kind::kCopying) {
    Fail(cudaErrorLaunchFailure, "shared ", NameOf(access), " at ", Hex(address),
         " before the wait for the cp.async at ", program_->locations[cell.writes.location]);
  }
  if (access == Access::kAtomic && cell.writes.kind == Kind::kAtomic) return;
  if (!HappenedBefore(cell.writes, who)) ReportRace(address, access, cell.writes, "write");
}

void SharedMemory::ReportRace(uint32_t address, Access access, const History& other,
                              const char* other_access) const {
  const std::string threads =
      other.warp == kManyWarps ? "several warps"
      : std::has_single_bit(other.lanes)
          ? Cat("thread ", other.warp * kWarpSize + std::countr_zero(other.lanes))
          : Cat("warp ", other.warp);
  Fail(cudaErrorLaunchFailure, "race: no barrier between this shared ", NameOf(access), " at ",
       Hex(address), " and the ", other_access, " by ", threads, " at ",
       program_->locations[other.location]);
}

void SharedMemory::CheckRead(uint32_t address, uint32_t size, Accessor who) {
  ForEachCell(address, size, Access::kRead, [&](Cell& cell) {
    CheckLastWrite(cell, address, Access::kRead, who);
    AddReader(cell, who);
  });
}

void SharedMemory::CheckWrite(uint32_t address, uint32_t size, const void* value, Accessor who,
                              Kind kind) {
  bool joined = false;
  ForEachCell(address, size, Access::kWrite, [&](Cell& cell) {
    if (!HappenedBefore(cell.reads, who)) ReportRace(address, Access::kWrite, cell.reads, "read");
    // Threads that write the same value, as when setting a flag, do not race.
    if (value != nullptr && cell.writes.kind == Kind::kPlain && !HappenedBefore(cell.writes, who) &&
        std::memcmp(&bytes_[address], value, size) == 0) {
      Join(cell.writes, who, kind);
      joined = true;
      return;
    }
    CheckLastWrite(cell, address, Access::kWrite, who);
    cell = {.writes = {now_, who.lanes, who.location, who.warp, kind}};
  });
  if (size == kLineBytes && !joined) lines_[address / kLineBytes].cell_bytes = kLineBytes;
}

std::byte* SharedMemory::Update(uint32_t address, uint32_t size, Accessor who) {
  ForEachCell(address, size, Access::kAtomic, [&](Cell& cell) {
    CheckLastWrite(cell, address, Access::kAtomic, who);
    if (!HappenedBefore(cell.reads, who)) ReportRace(address, Access::kAtomic, cell.reads, "read");
    Join(cell.writes, who, Kind::kAtomic);
  });
  return &bytes_[address];
}

}  // namespace cistern::gpusim
