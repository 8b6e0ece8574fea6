#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace cistern::gpusim {

// The controls that the README describes.
struct Settings {
  struct Failure {
    std::string function;
    int64_t call = 1;
    bool lasting = false;
    int64_t calls_seen = 0;
  };

  // An instruction, and another with the same operands that every kernel runs in its place.
  struct Swap {
    std::string_view right;
    std::string_view wrong;
  };

  // Throws on a value that makes no sense.
  static Settings FromEnvironment();

  // Counts a call of the function, and says whether this one is to fail.
  bool ShouldFail(std::string_view function);

  uint64_t memory_bytes = uint64_t{8} << 30;
  int num_devices = 1;
  std::vector<Failure> failures;
  bool break_mma = false;
  bool break_gemm = false;
  bool break_first_gemm = false;
  bool narrow_first_gemm = false;
  bool break_sums = false;
  bool break_fp8 = false;
  bool narrow_fp8 = false;
  bool break_f32_sums = false;
  Swap swap;
  bool has_fp8 = false;
  bool integrated = false;
  bool drives_display = false;
  uint64_t neighbour_bytes = 0;
  std::string stats_path;
};

}  // namespace cistern::gpusim
