// The CPU back end, in each instruction set that this CPU has. AMX takes only bf16 matrices whose
// columns are a multiple of 32, so tests choose between it and AVX-512 by their shapes.
#include "tests/kernels/test_device.h"

#include <algorithm>
#include <new>

#include "common/model/buffer_sizes.h"
#include "common/model/region.h"
#include "hwy/targets.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/matrix_kernel.h"

namespace cistern::test_device {
namespace {

constexpr std::align_val_t kAlignment{kRegionAlignment};

}  // namespace

std::vector<BackendKind> Kinds() {
  hwy::SetSupportedTargetsForTest(0);
  const int64_t targets = (hwy::SupportedTargets() & HWY_TARGETS) | HWY_STATIC_TARGET;
  std::vector<BackendKind> kinds;
  for (int64_t rest = targets; rest != 0; rest &= rest - 1) {
    const int64_t target = rest & -rest;
    const std::string name = hwy::TargetName(target);
    const std::string avx512 =
        cpu::AmxKernel() == nullptr ? "AVX-512" : "AVX-512 with AMX for bf16";
    kinds.push_back({.name = "Cpu" + name,
                     .description = "CPU, " + (name == "AVX3" ? avx512 : name) + ", 2 threads",
                     .weight_dtypes = {DType::kBf16, DType::kF16, DType::kF32},
                     .kv_dtypes = {DType::kF16, DType::kF32},
                     .instruction_set = target});
  }
  return kinds;
}

bool IsSimulated() { return false; }

size_t ScratchBytes(const ModelSpec& spec, const Capacity& capacity) {
  return capacity.num_threads * ThreadScratchBytes(spec.vocab_size);
}

int LogitsTileRows(const Capacity& /*capacity*/) { return kLogitsTileRows; }

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(const BackendKind& kind,
                                                     const ModelSpec& /*spec*/,
                                                     const Capacity& capacity,
                                                     std::span<std::byte> scratch) {
  hwy::SetSupportedTargetsForTest(kind.instruction_set);
  return MakeCpuBackend(capacity.num_threads, scratch);
}

std::byte* Allocate(size_t num_bytes) {
  return static_cast<std::byte*>(operator new(num_bytes, kAlignment));
}

void Free(std::byte* data) { operator delete(data, kAlignment); }

void Fill(std::span<std::byte> to, std::byte value) { std::ranges::fill(to, value); }

void Upload(std::span<const std::byte> bytes, std::byte* to) { std::ranges::copy(bytes, to); }

void Download(std::span<const std::byte> bytes, std::byte* to) { std::ranges::copy(bytes, to); }

}  // namespace cistern::test_device
