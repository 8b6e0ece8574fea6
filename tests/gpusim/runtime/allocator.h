#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "tests/gpusim/machine/global_memory.h"
#include "tests/gpusim/runtime/counters.h"
#include "tests/gpusim/runtime/settings.h"

namespace cistern::gpusim {

// Hands out device and pinned memory, and keeps the device's within its size. A lack of memory is
// a Refusal, and a bad argument is a Fault.
class Allocator {
 public:
  Allocator(const Settings& settings, GlobalMemory& memory, Counters& counters);

  // Another process takes GPUSIM_NEIGHBOUR bytes once this one has run a matrix product.
  uint64_t free_bytes() const {
    const uint64_t used =
        counters_.device_bytes + (counters_.gemms > 0 ? settings_.neighbour_bytes : 0);
    return settings_.memory_bytes - std::min(used, settings_.memory_bytes);
  }

  // Device memory that has no address, such as a kernel's code.
  void Take(uint64_t bytes);
  void Give(uint64_t bytes);

  uint64_t Allocate(uint64_t size);
  void Free(uint64_t address);

  void* AllocatePinned(size_t size);
  void FreePinned(void* pointer);
  // Throws if the bytes start in a pinned allocation and run off its end.
  bool IsPinned(const void* pointer, size_t size) const;

  // Virtual memory management. A physical allocation lasts until it is released and unmapped.
  uint64_t Reserve(uint64_t size, uint64_t alignment);
  void FreeReservation(uint64_t address, uint64_t size);
  uint64_t Create(uint64_t size);
  void Release(uint64_t handle);
  void Map(uint64_t address, uint64_t size, uint64_t handle);
  void AllowAccess(uint64_t address, uint64_t size);
  void Unmap(uint64_t address, uint64_t size);

 private:
  struct Physical {
    uint64_t size;
    bool was_mapped = false;
    int references = 1;
  };

  struct Mapping {
    uint64_t size;
    uint64_t handle;
  };

  struct Pinned {
    std::unique_ptr<std::byte[]> storage;
    size_t size;
  };

  bool IsAnyMapped(uint64_t address, uint64_t size) const;
  // The addresses of the mappings that make up exactly this range.
  std::vector<uint64_t> MappingsOf(uint64_t address, uint64_t size) const;
  void Unreference(uint64_t handle);

  const Settings& settings_;
  GlobalMemory& memory_;
  Counters& counters_;
  std::map<uint64_t, uint64_t> allocation_sizes_;
  std::map<uint64_t, uint64_t> reservation_sizes_;
  std::map<uint64_t, Physical> physical_;
  std::map<uint64_t, Mapping> mappings_;
  std::map<const std::byte*, Pinned> pinned_;
  uint64_t next_handle_ = 1;
};

}  // namespace cistern::gpusim
