#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "tests/gpusim/machine/multiprocessor.h"
#include "tests/gpusim/machine/program.h"
#include "tests/gpusim/ptx/module.h"
#include "tests/gpusim/runtime/allocator.h"
#include "tests/gpusim/runtime/counters.h"
#include "tests/gpusim/runtime/settings.h"
#include "tests/gpusim/runtime/streams.h"

namespace cistern::gpusim {

// The limits of a launch: the tightest among the GPUs that Cistern is built for.
inline constexpr int kMaxThreadsPerBlock = 1024;
inline constexpr Dimensions kMaxBlock = {1024, 1024, 64};
inline constexpr Dimensions kMaxGrid = {0x7fffffff, 65535, 65535};
inline constexpr int kRegistersPerBlock = 64 << 10;
inline constexpr int kDefaultSharedBytes = 48 << 10;
inline constexpr int kMaxSharedBytes = 99 << 10;

// Records which kernel a host function launches. This happens before `main`, and outlasts a reset.
void RegisterKernel(const void* host_function, const void* fat_binary, const char* mangled_name);

// A device's kernels, each known by its host function and decoded when it is first needed.
class Kernels {
 public:
  Kernels(GlobalMemory& memory, Allocator& allocator, Counters& counters, const Settings& settings)
      : memory_(memory),
        allocator_(allocator),
        counters_(counters),
        swap_(settings.swap),
        multiprocessor_(memory, settings.break_mma) {}

  bool IsFirstLaunch(const void* host_function) { return !Find(host_function).resident; }
  void SetMaxDynamicSharedBytes(const void* host_function, int bytes);

  // Checks the launch and copies its arguments.
  Work Prepare(const void* host_function, const Dimensions& grid, const Dimensions& block,
               size_t dynamic_shared_bytes, void** arguments);

 private:
  struct Kernel {
    std::string name;
    Program program;
    int num_registers = 0;
    size_t max_dynamic_shared_bytes = 0;
    bool resident = false;  // Whether its code takes device memory yet.
  };

  std::string_view PtxOf(const void* fat_binary);
  Kernel& Find(const void* host_function);
  static void CheckLimits(const Kernel& kernel, const Dimensions& grid, const Dimensions& block,
                          size_t dynamic_shared_bytes);
  void Run(const Kernel& kernel, const Launch& launch);

  GlobalMemory& memory_;
  Allocator& allocator_;
  Counters& counters_;
  Settings::Swap swap_;
  Multiprocessor multiprocessor_;
  std::map<const void*, std::string> swapped_ptx_;
  std::map<const void*, Module> modules_;
  std::map<const void*, Kernel> kernels_;
};

}  // namespace cistern::gpusim
