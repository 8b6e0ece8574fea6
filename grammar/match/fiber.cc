#include "grammar/match/fiber.h"

#include <sys/mman.h>

#include <new>

#include "common/units.h"
#include "grammar/match/heap_meter.h"

namespace cistern {
namespace {

using std::chrono::steady_clock;

// XGrammar matches without recursion. An overflow hits the guard, and is a crash like any other.
constexpr int64_t kStackBytes = 128 * kKiB;
constexpr int64_t kGuardBytes = 64 * kKiB;

constexpr unsigned kCheckpointsPerClockReading = 32;

struct Abandoned {};

// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): the hook takes no argument.
Fiber* running = nullptr;

}  // namespace

Fiber::Fiber()
    : stack_(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0)) {
  if (stack_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(stack_, kGuardBytes, PROT_NONE);
  CountHeldBytes(kStackBytes);
}

Fiber::~Fiber() {
  Abandon();
  munmap(stack_, kStackBytes);
  CountHeldBytes(-kStackBytes);
}

void Fiber::Assign(std::function<void()> function) {
  function_ = std::move(function);
  getcontext(&context_);
  context_.uc_stack = {.ss_sp = stack_, .ss_size = kStackBytes};
  context_.uc_link = &caller_;
  makecontext(&context_, Enter, 0);
}

bool Fiber::Run(std::chrono::microseconds slice) {
  slice_end_ = steady_clock::now() + slice;
  under_way_ = true;
  SwitchIn();
  return !under_way_;
}

void Fiber::Abandon() {
  abandoned_ = true;
  if (under_way_) SwitchIn();
  abandoned_ = false;
}

void Fiber::Checkpoint() {
  Fiber* self = running;
  if (self == nullptr || ++self->num_checkpoints_ % kCheckpointsPerClockReading != 0) return;
  if (steady_clock::now() < self->slice_end_) return;
  swapcontext(&self->context_, &self->caller_);
  if (self->abandoned_) throw Abandoned();
}

void Fiber::Enter() {
  try {
    running->function_();
  } catch (const Abandoned&) {  // NOLINT(bugprone-empty-catch): unwinding was the point.
  }
  running->under_way_ = false;
}

void Fiber::SwitchIn() {
  running = this;
  swapcontext(&caller_, &context_);
  running = nullptr;
}

}  // namespace cistern
