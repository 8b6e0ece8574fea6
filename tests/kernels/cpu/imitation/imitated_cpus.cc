// AVX-512 alone, with BF16 as on Zen 4, and with AMX too as on a recent Xeon.
#include "tests/kernels/cpu/imitation/units.h"
#include "tests/kernels/cpu/test_cpus.h"

namespace cistern {
namespace {

int64_t& CurrentId() {
  static int64_t id = 0;
  return id;
}

}  // namespace

std::vector<TestCpu> TestCpus() {
  return {{.name = "ImitatedAvx512", .vectors = "AVX-512", .id = 0},
          {.name = "ImitatedZen4",
           .vectors = "AVX-512",
           .has_avx512_bf16 = true,
           .has_byte_dots = true,
           .id = 1},
          {.name = "ImitatedAmx",
           .vectors = "AVX-512",
           .has_avx512_bf16 = true,
           .has_byte_dots = true,
           .has_amx = true,
           .id = 2}};
}

void BecomeCpu(int64_t id) { CurrentId() = id; }

bool imitation::HasAvx512Bf16() { return CurrentId() >= 1; }
bool imitation::HasAmx() { return CurrentId() == 2; }

}  // namespace cistern
