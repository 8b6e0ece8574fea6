#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "common/check.h"
#include "common/model/buffer_sizes.h"
#include "common/units.h"
#include "kernels/cpu/kernel_choice.h"
#include "kernels/cpu/thread_pool.h"

namespace cistern::cpu {

inline constexpr int kMaxThreads = 1024;

// The kernels, threads and scratch memory that ops work with. Scratch holds nothing between ops.
class Workspace {
 public:
  Workspace(const KernelChoice& kernels, int num_threads, std::span<std::byte> scratch)
      : kernels_(kernels),
        pool_(num_threads),
        floats_(reinterpret_cast<float*>(scratch.data()), scratch.size() / sizeof(float)),
        private_floats_((floats_.size() / num_threads) - (kSharedScratchBytes / sizeof(float))) {
    CISTERN_CHECK(num_threads <= kMaxThreads);
    CISTERN_CHECK(std::ssize(scratch) >= num_threads * ThreadScratchBytes(1));
  }

  const KernelChoice& kernels() const { return kernels_; }
  int num_threads() const { return pool_.num_threads(); }

  // One thread's own scratch, and the scratch for results that pass between threads.
  std::span<float> PrivateScratch(int thread) const {
    return floats_.subspan(thread * private_floats_, private_floats_);
  }
  std::span<float> SharedScratch() const {
    return floats_.subspan(num_threads() * private_floats_);
  }

  void ParallelFor(int num_tasks, ThreadPool::Body body) { pool_.ParallelFor(num_tasks, body); }

  // Runs body(row) for each row, using several threads only if the work repays waking them.
  template <typename Body>
  void ForEachRow(int num_rows, int floats_per_row, const Body& body) {
    constexpr int kFloatsPerTask = 4096;
    const int rows_per_task = CeilDiv(kFloatsPerTask, std::max(floats_per_row, 1));
    ParallelFor(CeilDiv(num_rows, rows_per_task), [&](int task, int /*thread*/) {
      const int end = std::min(num_rows, (task + 1) * rows_per_task);
      for (int row = task * rows_per_task; row < end; ++row) body(row);
    });
  }

 private:
  KernelChoice kernels_;
  ThreadPool pool_;
  std::span<float> floats_;
  size_t private_floats_;
};

}  // namespace cistern::cpu
