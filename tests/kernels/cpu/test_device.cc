// The CPU back end, on each test CPU and in each arithmetic. AMX takes only bf16 matrices whose
// columns are a multiple of 32, so tests choose between it and AVX-512 by their shapes.
#include "tests/kernels/test_device.h"

#include <algorithm>
#include <new>

#include "common/model/buffer_sizes.h"
#include "common/model/region.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/cpu/test_cpus.h"

namespace cistern::test_device {
namespace {

constexpr std::align_val_t kAlignment{kRegionAlignment};

BackendKind InF32(const TestCpu& cpu) {
  return {.name = "Cpu" + cpu.name,
          .description = "CPU, " + (cpu.has_amx ? "AMX" : cpu.vectors) + ", float32, 2 threads",
          .weight_dtypes = {DType::kBf16, DType::kF16, DType::kF32},
          .kv_dtypes = {DType::kF16, DType::kF32},
          .cpu_id = cpu.id};
}

BackendKind InBf16(const TestCpu& cpu) {
  const std::string unit = cpu.has_amx ? "AMX" : cpu.has_avx512_bf16 ? "AVX-512 BF16" : "";
  return {.name = "Cpu" + cpu.name + "InBf16",
          .description = "CPU, " + (unit.empty() ? cpu.vectors : unit) + ", bfloat16, 2 threads",
          .warning = unit.empty() ? "is slower than auto" : "",
          .weight_dtypes = {DType::kBf16},
          .kv_dtypes = {cpu.has_avx512_bf16 ? DType::kBf16 : DType::kF16},
          .cpu_arithmetic = unit.empty() ? CpuArithmetic::kBf16 : CpuArithmetic::kBf16IfFaster,
          .bf16_head_multiple = cpu.has_amx ? 32 : 1,
          .cpu_id = cpu.id};
}

}  // namespace

std::vector<BackendKind> Kinds() {
  std::vector<BackendKind> kinds;
  for (const TestCpu& cpu : TestCpus()) kinds.insert(kinds.end(), {InF32(cpu), InBf16(cpu)});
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
  BecomeCpu(kind.cpu_id);
  return MakeCpuBackend(capacity, scratch);
}

std::byte* Allocate(size_t num_bytes) {
  return static_cast<std::byte*>(operator new(num_bytes, kAlignment));
}

void Free(std::byte* data) { operator delete(data, kAlignment); }

void Fill(std::span<std::byte> to, std::byte value) { std::ranges::fill(to, value); }

void Upload(std::span<const std::byte> bytes, std::byte* to) { std::ranges::copy(bytes, to); }

void Download(std::span<const std::byte> bytes, std::byte* to) { std::ranges::copy(bytes, to); }

}  // namespace cistern::test_device
