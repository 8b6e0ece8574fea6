// What the kernel lets this process use, and what a process does use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace cistern {

// The tightest limits of this process's control groups, v1 or v2, and of all their ancestors.
struct CgroupLimits {
  // Beyond it the kernel kills a process or, at memory.high, slows the group to a crawl.
  std::optional<int64_t> memory_bytes;
  bool memory_is_throttled = false;  // It is memory.high.
  std::optional<double> num_cpus;
};

// `root` is where /proc and /sys are. Whatever cannot be read is no limit.
CgroupLimits ReadCgroupLimits(const std::filesystem::path& root);

// How much more could be taken now without the kernel killing or slowing a process: the least that
// the machine and those groups have left, counting file pages as free. Unset if nothing says.
std::optional<int64_t> ReadHeadroomBytes(const std::filesystem::path& root);

// Zero if the process is gone.
int64_t ResidentBytes(int pid);

// The lesser of the affinity mask and the CPU quota.
int CountCpus();

}  // namespace cistern
