// The CPUs that a test program can run the kernels as. It is linked with one definition of this:
// the real CPU's instruction sets, or imitations.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace cistern {

struct TestCpu {
  std::string name;     // For the names of tests.
  std::string vectors;  // As the start-up line calls them.
  bool has_avx512_bf16 = false;
  bool has_byte_dots = false;  // VNNI, or Arm's dot product.
  bool has_amx = false;
  int64_t id = 0;
};

std::vector<TestCpu> TestCpus();

// Makes the kernels take the CPU for this one from now on.
void BecomeCpu(int64_t id);

}  // namespace cistern
