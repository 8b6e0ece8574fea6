#pragma once

#include <ucontext.h>

#include <chrono>
#include <functional>

namespace cistern {

// Runs a function on a stack of its own, a slice of time at a time. So one thread can put a slow
// mask aside, answer the quick ones, and come back to it.
class Fiber {
 public:
  // Throws std::bad_alloc if there is no room for the stack.
  Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // The last function must have ended. This one may let no exception of its own escape.
  void Assign(std::function<void()> function);

  // Runs the function until it returns, which gives true, or until a Checkpoint after `slice`.
  bool Run(std::chrono::microseconds slice);

  // Unwinds a function that is under way, by an exception that is not a std::exception.
  void Abandon();

  // The function calls this often. It is cheap, and does nothing outside a fiber.
  static void Checkpoint();

 private:
  static void Enter();
  void SwitchIn();

  void* stack_;
  std::function<void()> function_;
  ucontext_t context_{};
  ucontext_t caller_{};
  std::chrono::steady_clock::time_point slice_end_;
  unsigned num_checkpoints_ = 0;
  bool under_way_ = false;
  bool abandoned_ = false;
};

}  // namespace cistern
