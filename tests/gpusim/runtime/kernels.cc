#include "tests/gpusim/runtime/kernels.h"

#include <cxxabi.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "tests/gpusim/fault.h"
#include "tests/gpusim/runtime/fat_binary.h"

namespace cistern::gpusim {
namespace {

constexpr uint64_t kCodeBytes = 64 << 10;

struct Registration {
  const void* fat_binary;
  const char* mangled_name;
};

std::map<const void*, Registration>& Registry() {
  static auto& registry = *new std::map<const void*, Registration>;
  return registry;
}

std::string Demangle(const char* mangled) {
  char* demangled = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
  std::string name = demangled == nullptr ? mangled : demangled;
  std::free(demangled);
  return name;
}

}  // namespace

void RegisterKernel(const void* host_function, const void* fat_binary, const char* mangled_name) {
  Registry()[host_function] = {fat_binary, mangled_name};
}

void Kernels::SetMaxDynamicSharedBytes(const void* host_function, int bytes) {
  Kernel& kernel = Find(host_function);
  if (bytes < 0 || bytes + kernel.program.static_shared_bytes > kMaxSharedBytes) {
    throw Refusal(cudaErrorInvalidValue);
  }
  kernel.max_dynamic_shared_bytes = bytes;
}

Work Kernels::Prepare(const void* host_function, const Dimensions& grid, const Dimensions& block,
                      size_t dynamic_shared_bytes, void** arguments) {
  Kernel& kernel = Find(host_function);
  CheckLimits(kernel, grid, block, dynamic_shared_bytes);
  if (!kernel.resident) allocator_.Take(kCodeBytes);
  kernel.resident = true;

  Launch launch{grid, block, static_cast<uint32_t>(dynamic_shared_bytes)};
  launch.parameters.resize(kernel.program.parameter_bytes);
  for (const Extent parameter : kernel.program.parameters) {
    std::memcpy(&launch.parameters[parameter.offset], *arguments++, parameter.size);
  }
  return {[this, &kernel, launch = std::move(launch)] { Run(kernel, launch); }};
}

std::string_view Kernels::PtxOf(const void* fat_binary) {
  if (swap_.right.empty()) return FindPtx(fat_binary);
  std::string& ptx = swapped_ptx_.try_emplace(fat_binary, FindPtx(fat_binary)).first->second;
  for (size_t at = ptx.find(swap_.right); at != std::string::npos; at = ptx.find(swap_.right, at)) {
    ptx.replace(at, swap_.right.size(), swap_.wrong);
  }
  return ptx;
}

Kernels::Kernel& Kernels::Find(const void* host_function) {
  if (const auto found = kernels_.find(host_function); found != kernels_.end())
    return found->second;
  if (!Registry().contains(host_function)) Fail(cudaErrorInvalidDeviceFunction, "not a kernel");
  const auto [fat_binary, mangled_name] = Registry()[host_function];
  Kernel kernel{Demangle(mangled_name)};
  try {
    Module& module = modules_.try_emplace(fat_binary, PtxOf(fat_binary), memory_).first->second;
    kernel.program = module.Load(mangled_name);
  } catch (const Fault& fault) {
    Fail(fault.code, kernel.name, " at ", fault.message);
  }
  kernel.num_registers = FindRegisterCount(fat_binary, mangled_name).value_or(0);
  kernel.max_dynamic_shared_bytes = kDefaultSharedBytes - kernel.program.static_shared_bytes;
  return kernels_[host_function] = std::move(kernel);
}

void Kernels::CheckLimits(const Kernel& kernel, const Dimensions& grid, const Dimensions& block,
                          size_t dynamic_shared_bytes) {
  for (int i = 0; i < 3; ++i) {
    if (grid[i] == 0 || grid[i] > kMaxGrid[i] || block[i] == 0 || block[i] > kMaxBlock[i]) {
      Fail(cudaErrorInvalidConfiguration, kernel.name, ": dimension ", i, " has ", grid[i],
           " blocks of ", block[i], " threads");
    }
  }
  const uint32_t num_threads = block[0] * block[1] * block[2];
  if (num_threads > kernel.program.max_threads) {
    Fail(cudaErrorInvalidConfiguration, kernel.name, ": a block has ", num_threads,
         " threads, and the limit is ", kernel.program.max_threads);
  }
  // A GPU rounds a thread's registers up to a multiple of eight, and a block's warps to one of
  // four.
  if (RoundUp(kernel.num_registers, 8) * RoundUp(num_threads, 4 * kWarpSize) > kRegistersPerBlock) {
    Fail(cudaErrorLaunchOutOfResources, kernel.name, ": there are too few registers for ",
         num_threads, " threads with ", kernel.num_registers, " each");
  }
  if (dynamic_shared_bytes > kernel.max_dynamic_shared_bytes) {
    Fail(cudaErrorInvalidValue, kernel.name, ": a block has ", dynamic_shared_bytes,
         " bytes of dynamic shared memory, and the limit is ", kernel.max_dynamic_shared_bytes);
  }
}

void Kernels::Run(const Kernel& kernel, const Launch& launch) {
  try {
    const Traffic traffic = multiprocessor_.Run(kernel.program, launch);
    Counters::Kernel& totals = counters_.kernels[kernel.name];
    ++totals.launches;
    totals.busy_blocks += traffic.busy_blocks;
    totals.bytes_read += traffic.bytes_read;
    totals.bytes_written += traffic.bytes_written;
  } catch (const Fault& fault) {
    Fail(fault.code, kernel.name, " at ", fault.message);
  }
}

}  // namespace cistern::gpusim
