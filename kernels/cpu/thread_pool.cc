#include "kernels/cpu/thread_pool.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "hwy/cache_control.h"

namespace cistern::cpu {
namespace {

constexpr uint32_t kGateOpen = 1U << 31U;

// With more threads than cores, a thread that spins takes the core from the one that it is waiting
// for.
std::chrono::nanoseconds SpinTime(int num_threads) {
  cpu_set_t cores;
  const bool crowded =
      sched_getaffinity(0, sizeof(cores), &cores) == 0 && num_threads > CPU_COUNT(&cores);
  return std::chrono::microseconds(crowded ? 0 : 50);
}

void Futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

}  // namespace

uint32_t ThreadPool::Signal::AwaitChange(uint32_t old, std::chrono::nanoseconds spin_time) {
  const auto deadline = std::chrono::steady_clock::now() + spin_time;
  for (;;) {
    if (const uint32_t current = word.load(); current != old) return current;
    if (std::chrono::steady_clock::now() < deadline) {
      hwy::Pause();
    } else {
      ++num_sleepers;
      Futex(word, FUTEX_WAIT_PRIVATE, old);
      --num_sleepers;
    }
  }
}

void ThreadPool::Signal::Wake() {
  if (num_sleepers > 0) Futex(word, FUTEX_WAKE_PRIVATE, INT_MAX);
}

ThreadPool::ThreadPool(int num_threads) : spin_time_(SpinTime(num_threads)), shares_(num_threads) {
  threads_.reserve(num_threads - 1);
  for (int thread = 1; thread < num_threads; ++thread) {
    threads_.emplace_back([this, thread] { Serve(thread); });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++loops_started_.word;
  loops_started_.Wake();
}

void ThreadPool::ParallelFor(int num_tasks, Body body) {
  if (num_tasks <= 1 || threads_.empty()) {
    for (int task = 0; task < num_tasks; ++task) body(task, 0);
    return;
  }
  body_ = &body;
  int first_task = 0;
  for (int thread = 0; thread < num_threads(); ++thread) {
    Share& share = shares_[thread];
    share.next.store(first_task, std::memory_order_relaxed);
    first_task += (num_tasks + num_threads() - 1 - thread) / num_threads();
    share.end = first_task;
  }
  gate_.word += kGateOpen;
  ++loops_started_.word;
  loops_started_.Wake();

  RunTasks(0);

  uint32_t num_inside = gate_.word -= kGateOpen;
  while (num_inside != 0) num_inside = gate_.AwaitChange(num_inside, spin_time_);
  body_ = nullptr;
}

void ThreadPool::Serve(int thread) {
  uint32_t loop = 0;
  while (!stopping_) {
    loop = loops_started_.AwaitChange(loop, spin_time_);
    if ((++gate_.word & kGateOpen) != 0) RunTasks(thread);
    if (--gate_.word == 0) gate_.Wake();
  }
}

void ThreadPool::RunTasks(int thread) {
  for (int i = 0; i < num_threads(); ++i) {
    Share& share = shares_[(thread + i) % num_threads()];
    // Reading before incrementing avoids writing to the cache line of a share that is finished.
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const int task = share.next.fetch_add(1, std::memory_order_relaxed);
      if (task < share.end) (*body_)(task, thread);
    }
  }
}

}  // namespace cistern::cpu
