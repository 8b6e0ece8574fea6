#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "tests/gpusim/machine/global_memory.h"
#include "tests/gpusim/machine/program.h"

namespace cistern::gpusim {

// A block's shared memory, and its race detector. A clock ticks at each synchronisation, and every
// byte remembers when and by whom it was last read and written. Two accesses race if one is a write
// and their threads have not synchronised in between, so a race is found whichever thread the
// simulator runs first. Every access throws a Fault if it is wrong.
class SharedMemory {
 public:
  struct Accessor {
    LaneMask lanes;  // One lane, or all of them for ldmatrix.
    uint16_t location;
    uint8_t warp;
  };

  void BeginLaunch(const Program& program, uint32_t dynamic_bytes);
  // Makes everything unwritten.
  void BeginBlock() { block_began_ = barrier_passed_ = ++now_; }
  void SyncBlock() { barrier_passed_ = ++now_; }
  void SyncWarp(int warp, LaneMask lanes, bool whole_warp);

  // Each access must be aligned to its size: a power of two, at most 16.
  // Usually a barrier separates it from any conflicting access. That fast path is inline.
  const std::byte* Read(uint32_t address, uint32_t size, Accessor who) {
    Cell* cell = ExactCell(address, size);
    if (cell != nullptr && IsSettled(cell->writes) && cell->writes.time >= block_began_) {
      AddReader(*cell, who);
    } else {
      CheckRead(address, size, who);
    }
    return &bytes_[address];
  }

  void Write(uint32_t address, uint32_t size, const void* value, Accessor who) {
    std::memcpy(Overwrite(address, size, value, who, Kind::kPlain), value, size);
  }

  std::byte* Update(uint32_t address, uint32_t size, Accessor who);

  // A cp.async. Nothing may touch the bytes until EndCopy, which counts as a write by `who`.
  std::byte* BeginCopy(uint32_t address, uint32_t size, Accessor who) {
    return Overwrite(address, size, nullptr, who, Kind::kCopying);
  }

  void EndCopy(uint32_t address, uint32_t size) {
    const uint32_t step = lines_[address / kLineBytes].cell_bytes;
    for (uint32_t at = address; at < address + size; at += step) {
      History& writes = CellAt(at).writes;
      writes.kind = Kind::kPlain;
      writes.time = now_;
    }
  }

 private:
  static constexpr uint32_t kLineBytes = 16;
  static constexpr uint8_t kManyWarps = 0xff;

  enum class Kind : uint8_t { kPlain, kAtomic, kCopying };

  // The threads that made accesses of one sort with no synchronisation between them.
  struct History {
    uint32_t time = 0;
    LaneMask lanes = 0;
    uint16_t location = 0;
    uint8_t warp = 0;
    Kind kind = Kind::kPlain;
  };

  struct Cell {
    History writes;
    History reads;
  };

  // A line's bytes share cells, which split when a smaller access comes. So a tile that is only
  // moved 16 bytes at a time costs one check for each.
  struct Line {
    uint16_t valid = 0;  // A bit for each byte that belongs to a variable.
    uint8_t cell_bytes = kLineBytes;
  };

  struct WarpClock {
    uint32_t all = 0;
    std::array<std::array<uint32_t, kWarpSize>, kWarpSize> pairs{};
  };

  Cell& CellAt(uint32_t address) {
    return cells_[address % kLineBytes * num_lines_ + address / kLineBytes];
  }

  // The cell of just these bytes, if there is one and the access is aligned and in bounds.
  Cell* ExactCell(uint32_t address, uint32_t size) {
    if (address % size != 0 || !IsValid(address, size)) return nullptr;
    return lines_[address / kLineBytes].cell_bytes == size ? &CellAt(address) : nullptr;
  }

  bool IsValid(uint32_t address, uint32_t size) const {
    const uint32_t bits = ((1u << size) - 1) << address % kLineBytes;
    return address / kLineBytes < num_lines_ && (lines_[address / kLineBytes].valid & bits) == bits;
  }

  bool IsSettled(const History& history) const {
    return history.time < barrier_passed_ && history.kind != Kind::kCopying;
  }

  void Join(History& history, Accessor who, Kind kind) const {
    const bool same_warp = history.warp == who.warp;
    if (history.time < barrier_passed_ || (same_warp && history.time < warps_[who.warp].all)) {
      history = {now_, who.lanes, who.location, who.warp, kind};
    } else {
      history = {now_, history.lanes | who.lanes, who.location, same_warp ? who.warp : kManyWarps,
                 kind};
    }
  }

  void AddReader(Cell& cell, Accessor who) const {
    // A read by the whole warp is over before any of its lanes goes on, so none can overtake it.
    if (who.lanes == kAllLanes) who.lanes = 0;
    Join(cell.reads, who, Kind::kPlain);
  }

  // `value` is what will be written, if that is known.
  std::byte* Overwrite(uint32_t address, uint32_t size, const void* value, Accessor who,
                       Kind kind) {
    Cell* cell = ExactCell(address, size);
    if (cell != nullptr && IsSettled(cell->writes) && IsSettled(cell->reads)) {
      cell->writes = {now_, who.lanes, who.location, who.warp, kind};
    } else {
      CheckWrite(address, size, value, who, kind);
    }
    return &bytes_[address];
  }

  void CheckRead(uint32_t address, uint32_t size, Accessor who);
  void CheckWrite(uint32_t address, uint32_t size, const void* value, Accessor who, Kind kind);
  template <typename Visit>
  void ForEachCell(uint32_t address, uint32_t size, Access access, Visit visit);
  void Split(uint32_t line_index, uint32_t cell_bytes);
  bool HappenedBefore(const History& history, Accessor who) const;
  // Throws unless the cell's last write is complete and ordered before this access.
  void CheckLastWrite(const Cell& cell, uint32_t address, Access access, Accessor who) const;
  [[noreturn]] void ReportRace(uint32_t address, Access access, const History& other,
                               const char* other_access) const;

  const Program* program_ = nullptr;
  std::vector<std::byte> bytes_;
  std::vector<Line> lines_;
  std::vector<Cell> cells_;
  std::vector<WarpClock> warps_;
  uint32_t num_lines_ = 0;
  uint32_t now_ = 0;
  uint32_t block_began_ = 0;
  uint32_t barrier_passed_ = 0;
};

}  // namespace cistern::gpusim
