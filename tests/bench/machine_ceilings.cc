// Prints this machine's memory read bandwidth and multiply-add rates, on all cores, as JSON.
// Speeds are reported as shares of these, so that they compare across machines.
#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <limits>
#include <span>
#include <thread>
#include <vector>

#include "common/units.h"
#include "worker/runtime/host_arena.h"

#ifdef __AVX512BF16__
#include "kernels/cpu/avx512_bf16.h"
#endif

namespace cistern {
namespace {

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif
constexpr size_t kLanes = kVectorBytes / sizeof(float);
using Vector = float __attribute__((vector_size(kVectorBytes)));

// Hides a value from the optimiser, which can then neither predict it nor drop what computes it.
Vector Opaque(Vector value) {
  const volatile Vector hidden = value;
  return hidden;
}

int CountCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

// The shortest of several runs of work(thread) on all threads: other load only ever adds time.
template <typename Work>
double FastestSeconds(int num_threads, const Work& work) {
  using Clock = std::chrono::steady_clock;
  constexpr int kRuns = 7;
  double fastest = std::numeric_limits<double>::infinity();
  for (int run = 0; run < kRuns; ++run) {
    const Clock::time_point start = Clock::now();
    std::vector<std::jthread> threads(num_threads);
    for (int thread = 0; thread < num_threads; ++thread)
      threads[thread] = std::jthread(work, thread);
    threads.clear();
    fastest = std::min(fastest, std::chrono::duration<double>(Clock::now() - start).count());
  }
  return fastest;
}

// Each thread sums far more than the caches hold, as several sequential streams. Like a worker's
// weights, they are on huge pages.
double ReadBytesPerSecond(int num_threads) {
  constexpr size_t kStreams = 4;
  constexpr size_t kStreamVectors = 64 * kMiB / kVectorBytes;
  const size_t num_vectors = num_threads * kStreams * kStreamVectors;
  const auto arena =
      MakeHostArena({.offset = static_cast<int64_t>(num_vectors * kVectorBytes)}).value();
  const std::span memory(reinterpret_cast<Vector*>(arena->bytes().data()), num_vectors);
  std::ranges::fill(memory, Vector{} + 1);
  const double seconds = FastestSeconds(num_threads, [&](int thread) {
    const Vector* own = &memory[thread * kStreams * kStreamVectors];
    std::array<Vector, kStreams> sums{};
    for (size_t i = 0; i < kStreamVectors; ++i) {
#pragma GCC unroll kStreams
      for (size_t s = 0; s < kStreams; ++s) sums[s] += own[(s * kStreamVectors) + i];
    }
    for (const Vector sum : sums) Opaque(sum);
  });
  return static_cast<double>(memory.size() * kVectorBytes) / seconds;
}

// Each thread runs enough independent chains to hide a multiply-add's latency.
template <typename MulAdd>
double FlopsPerSecond(int num_threads, size_t products_per_lane, const MulAdd& mul_add) {
  constexpr size_t kChains = 12;
  constexpr size_t kSteps = 30'000'000;
  const double seconds = FastestSeconds(num_threads, [&](int /*thread*/) {
    const Vector factor = Opaque(Vector{} + 0.75F);
    const Vector term = Opaque(Vector{} + 1);
    std::array<Vector, kChains> chains{};
    for (Vector& chain : chains) chain = Opaque(term);
    for (size_t step = 0; step < kSteps; ++step) {
#pragma GCC unroll 16
      for (Vector& chain : chains) chain = mul_add(chain, factor, term);
    }
    for (const Vector chain : chains) Opaque(chain);
  });
  return static_cast<double>(2 * products_per_lane * kLanes * kChains * kSteps * num_threads) /
         seconds;
}

void PrintCeilings() {
  const int num_threads = CountCores();
  const auto fp32 = [](Vector chain, Vector factor, Vector term) {
    return (chain * factor) + term;
  };
  fmt::print(R"({{"threads": {}, "read_gb_per_s": {:.1f}, "fp32_gflop_per_s": {:.1f})", num_threads,
             ReadBytesPerSecond(num_threads) / 1e9, FlopsPerSecond(num_threads, 1, fp32) / 1e9);
#ifdef __AVX512BF16__
  const auto bf16 = [](Vector chain, Vector factor, Vector term) -> Vector {
    return cpu::avx512_bf16::AddDots(factor, term, chain);
  };
  fmt::print(R"(, "bf16_gflop_per_s": {:.1f})", FlopsPerSecond(num_threads, 2, bf16) / 1e9);
#endif
  fmt::print("}}\n");
}

}  // namespace
}  // namespace cistern

int main() { cistern::PrintCeilings(); }
