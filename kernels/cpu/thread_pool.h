#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace cistern::cpu {

// Runs loops of a few microseconds or more on a fixed set of threads, without allocating. A loop
// never waits for a thread that has not joined it, so one that is asleep or has no core costs
// nothing. Idle threads spin across the gap between two ops, and sleep through the longer gap
// between steps. One thread at a time may call it.
class ThreadPool {
 public:
  using Body = absl::FunctionRef<void(int task, int thread)>;

  // Starts num_threads - 1 threads. The caller of ParallelFor is thread 0.
  explicit ThreadPool(int num_threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int num_threads() const { return static_cast<int>(shares_.size()); }

  // Runs `body` once for each task, and returns when all are done. Each thread works upwards
  // through its own run of consecutive tasks, then helps with the others'. Not reentrant.
  void ParallelFor(int num_tasks, Body body);

 private:
  static constexpr int kCacheLineBytes = 64;

  struct alignas(kCacheLineBytes) Share {
    std::atomic<int> next = 0;
    int end = 0;
  };

  // A word that threads can wait on. Whoever makes the change that they wait for calls Wake.
  struct alignas(kCacheLineBytes) Signal {
    // Returns the word, once it is no longer `old`.
    uint32_t AwaitChange(uint32_t old, std::chrono::nanoseconds spin_time);
    void Wake();

    std::atomic<uint32_t> word = 0;
    std::atomic<int> num_sleepers = 0;
  };

  void Serve(int thread);
  void RunTasks(int thread);

  Signal loops_started_;
  Signal gate_;  // kGateOpen while threads may join the loop, plus the number that are inside.
  const Body* body_ = nullptr;
  std::atomic<bool> stopping_ = false;
  std::chrono::nanoseconds spin_time_;
  std::vector<Share> shares_;
  std::vector<std::jthread> threads_;
};

}  // namespace cistern::cpu
