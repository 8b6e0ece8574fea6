#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace cistern::gpusim {

// The README says what each counts.
struct Counters {
  struct Kernel {
    uint64_t launches = 0;
    uint64_t busy_blocks = 0;
    uint64_t bytes_read = 0;
    uint64_t bytes_written = 0;
  };

  // Replaces the file atomically. Does nothing if the path is empty.
  void Write(const std::string& path) const;

  uint64_t device_allocations = 0;
  uint64_t pinned_allocations = 0;
  uint64_t device_bytes = 0;
  uint64_t peak_device_bytes = 0;
  uint64_t uploads = 0;
  uint64_t downloads = 0;
  uint64_t waits = 0;
  uint64_t graph_launches = 0;
  uint64_t kernel_launches = 0;
  uint64_t gemms = 0;
  uint64_t nccl_calls = 0;
  std::map<std::string, Kernel> kernels;
};

}  // namespace cistern::gpusim
