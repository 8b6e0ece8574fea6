// Each of Highway's targets that this CPU has. AVX-512 comes with whatever bf16 units it has too.
#include <sys/auxv.h>

#include "hwy/targets.h"
#include "kernels/cpu/matmul/matrix_kernel.h"
#include "tests/kernels/cpu/test_cpus.h"

namespace cistern {
namespace {

bool HasAvx512Bf16() {
#ifdef __x86_64__
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool HasByteDots(int64_t target) {
  if (target == HWY_EMU128) return false;
#ifdef __x86_64__
  return target == HWY_AVX3 ? __builtin_cpu_supports("avx512vnni")
                            : __builtin_cpu_supports("avxvnni");
#else
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
}

}  // namespace

std::vector<TestCpu> TestCpus() {
  hwy::SetSupportedTargetsForTest(0);
  const int64_t targets = (hwy::SupportedTargets() & HWY_TARGETS) | HWY_STATIC_TARGET;
  std::vector<TestCpu> cpus;
  for (int64_t rest = targets; rest != 0; rest &= rest - 1) {
    const int64_t target = rest & -rest;
    const bool avx512 = target == HWY_AVX3;
    cpus.push_back({.name = hwy::TargetName(target),
                    .vectors = avx512 ? "AVX-512" : hwy::TargetName(target),
                    .has_avx512_bf16 = avx512 && HasAvx512Bf16(),
                    .has_byte_dots = HasByteDots(target),
                    .has_amx = avx512 && cpu::AmxKernel(/*round_to_bf16=*/false) != nullptr,
                    .id = target});
  }
  return cpus;
}

void BecomeCpu(int64_t id) { hwy::SetSupportedTargetsForTest(id); }

}  // namespace cistern
