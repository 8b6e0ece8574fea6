#include "common/os/system_limits.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "common/os/file.h"
#include "common/units.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

Words LinesOf(const fs::path& file) {
  return absl::StrSplit(ReadFile(file).value_or(""), '\n', absl::SkipEmpty());
}

// Version 2 has one hierarchy, whose list of controllers is empty.
bool Lists(const std::string& controllers, const std::string& controller) {
  const Words listed = absl::StrSplit(controllers, ',');
  return std::ranges::count(listed, controller) > 0;
}

// The process's group, from lines of "id:controllers:path".
std::optional<fs::path> GroupOf(const fs::path& root, const std::string& controller) {
  for (const std::string& line : LinesOf(root / "proc/self/cgroup")) {
    const Words fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() == 3 && Lists(fields[1], controller)) return fields[2];
  }
  return std::nullopt;
}

// The folders of the process's group and of its visible ancestors, for a version 1 controller, or
// for version 2 if that is empty.
std::vector<fs::path> GroupFolders(const fs::path& root, const std::string& controller) {
  const std::optional<fs::path> group = GroupOf(root, controller);
  if (!group) return {};
  for (const std::string& line : LinesOf(root / "proc/self/mountinfo")) {
    // id parent device mounted-group mount-point options... - type source super-options
    const Words fields = absl::StrSplit(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (controller.empty() ? type != "cgroup2"
                           : type != "cgroup" || !Lists(fields.back(), controller)) {
      continue;
    }
    // A container usually has its own group mounted as the top one.
    std::vector<fs::path> folders = {root / fs::path(fields[4]).relative_path()};
    for (const fs::path& name : group->lexically_relative(fields[3])) {
      if (name == "..") break;
      folders.push_back(folders.back() / name);
    }
    return folders;
  }
  return {};
}

// Unset for "max", -1 and a missing file.
std::optional<int64_t> PositiveNumber(const fs::path& file, size_t index = 0) {
  const Words words = absl::StrSplit(ReadFile(file).value_or(""), ' ');
  int64_t number = 0;
  if (index < words.size() && absl::SimpleAtoi(words[index], &number) && number > 0) return number;
  return std::nullopt;
}

// From a file with lines of "name number".
std::optional<int64_t> NamedNumber(const fs::path& file, const std::string& name) {
  for (const std::string& line : LinesOf(file)) {
    const Words words = absl::StrSplit(line, ' ', absl::SkipEmpty());
    int64_t number = 0;
    if (words.size() > 1 && words[0] == name && absl::SimpleAtoi(words[1], &number)) return number;
  }
  return std::nullopt;
}

// What the two versions call the same things.
struct MemoryController {
  const char* name;
  const char* limit_file;
  const char* usage_file;
  std::array<const char*, 2> file_page_statistics;
};

constexpr std::array<MemoryController, 2> kMemoryControllers = {{
    {"", "memory.max", "memory.current", {"active_file", "inactive_file"}},
    {"memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file", "total_inactive_file"}},
}};

std::optional<double> Ratio(std::optional<int64_t> quota, std::optional<int64_t> period) {
  if (!quota || !period) return std::nullopt;
  return static_cast<double>(*quota) / static_cast<double>(*period);
}

template <typename T>
void Tighten(std::optional<T>& limit, std::optional<T> other) {
  if (other && (!limit || *other < *limit)) limit = other;
}

// Version 1 also reports the tightest limit of the ancestors, which a container cannot see. Its
// soft limit acts only while the whole machine is short of memory, so that is no limit.
std::optional<int64_t> HardMemoryLimit(const fs::path& folder, const MemoryController& controller) {
  std::optional<int64_t> limit = PositiveNumber(folder / controller.limit_file);
  Tighten(limit, NamedNumber(folder / "memory.stat", "hierarchical_memory_limit"));
  return limit;
}

std::optional<int64_t> MemoryLimit(const fs::path& folder, const MemoryController& controller) {
  std::optional<int64_t> limit = HardMemoryLimit(folder, controller);
  Tighten(limit, PositiveNumber(folder / "memory.high"));
  return limit;
}

}  // namespace

CgroupLimits ReadCgroupLimits(const fs::path& root) {
  CgroupLimits limits;
  std::optional<int64_t> hard_limit;
  for (const MemoryController& controller : kMemoryControllers) {
    for (const fs::path& folder : GroupFolders(root, controller.name)) {
      Tighten(limits.memory_bytes, MemoryLimit(folder, controller));
      Tighten(hard_limit, HardMemoryLimit(folder, controller));
    }
  }
  limits.memory_is_throttled = limits.memory_bytes != hard_limit;
  for (const fs::path& folder : GroupFolders(root, "")) {
    Tighten(limits.num_cpus,
            Ratio(PositiveNumber(folder / "cpu.max", 0), PositiveNumber(folder / "cpu.max", 1)));
  }
  for (const fs::path& folder : GroupFolders(root, "cpu")) {
    Tighten(limits.num_cpus, Ratio(PositiveNumber(folder / "cpu.cfs_quota_us"),
                                   PositiveNumber(folder / "cpu.cfs_period_us")));
  }
  return limits;
}

std::optional<int64_t> ReadHeadroomBytes(const fs::path& root) {
  std::optional<int64_t> headroom = NamedNumber(root / "proc/meminfo", "MemAvailable:");
  if (headroom) *headroom *= kKiB;
  for (const MemoryController& controller : kMemoryControllers) {
    for (const fs::path& folder : GroupFolders(root, controller.name)) {
      const std::optional<int64_t> limit = MemoryLimit(folder, controller);
      if (!limit) continue;
      int64_t pinned = PositiveNumber(folder / controller.usage_file).value_or(0);
      for (const char* statistic : controller.file_page_statistics) {
        pinned -= NamedNumber(folder / "memory.stat", statistic).value_or(0);
      }
      Tighten<int64_t>(headroom, *limit - std::max<int64_t>(pinned, 0));
    }
  }
  return headroom;
}

int64_t ResidentBytes(int pid) {
  const std::string statm = ReadFile(fmt::format("/proc/{}/statm", pid)).value_or("");
  const size_t second_field = std::min(statm.find(' '), statm.size());
  return std::strtoll(statm.c_str() + second_field, nullptr, /*base=*/10) * getpagesize();
}

int CountCpus() {
  int num_cpus = static_cast<int>(std::thread::hardware_concurrency());
  if (cpu_set_t mask; sched_getaffinity(0, sizeof(mask), &mask) == 0) num_cpus = CPU_COUNT(&mask);
  // Rounded down: a thread that is throttled holds up all the others.
  if (const std::optional<double> quota = ReadCgroupLimits("/").num_cpus) {
    num_cpus = std::min(num_cpus, static_cast<int>(*quota));
  }
  return std::max(num_cpus, 1);
}

}  // namespace cistern
