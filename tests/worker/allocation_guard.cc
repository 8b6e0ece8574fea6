#include "tests/worker/allocation_guard.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-*): the C library fixes these names.

namespace {

std::atomic<int64_t>& Allocations() {
  static constinit std::atomic<int64_t> count = 0;
  return count;
}

}  // namespace

#ifdef CISTERN_SANITIZER_OWNS_MALLOC

extern "C" void __sanitizer_malloc_hook(const volatile void* /*memory*/, size_t /*size*/) {
  ++Allocations();
}

#else

extern "C" {

void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* memory, size_t size);
void* __libc_memalign(size_t alignment, size_t size);
void* __libc_valloc(size_t size);

void* malloc(size_t size) noexcept {
  ++Allocations();
  return __libc_malloc(size);
}

void* calloc(size_t count, size_t size) noexcept {
  ++Allocations();
  return __libc_calloc(count, size);
}

void* realloc(void* memory, size_t size) noexcept {
  ++Allocations();
  return __libc_realloc(memory, size);
}

void* valloc(size_t size) noexcept {
  ++Allocations();
  return __libc_valloc(size);
}

void* memalign(size_t alignment, size_t size) noexcept {
  ++Allocations();
  return __libc_memalign(alignment, size);
}

void* aligned_alloc(size_t alignment, size_t size) noexcept { return memalign(alignment, size); }

int posix_memalign(void** memory, size_t alignment, size_t size) noexcept {
  *memory = memalign(alignment, size);
  return *memory == nullptr ? ENOMEM : 0;
}

}  // extern "C"

#endif

// NOLINTEND(bugprone-reserved-identifier, readability-*)

namespace cistern {
namespace {

bool IsAnotherThreadRunnable() {
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    if (thread.path().filename() == std::to_string(gettid())) continue;
    std::string stat;  // "ID (NAME) STATE ..."
    std::getline(std::ifstream(thread.path() / "stat"), stat);
    if (stat.find(") S ") == std::string::npos) return true;
  }
  return false;
}

// A sanitizer allocates when a thread first runs, which on a busy machine can be long after the
// thread was made.
int64_t AllocationsOnceOtherThreadsSleep() {
  while (IsAnotherThreadRunnable()) std::this_thread::yield();
  return Allocations();
}

}  // namespace

AllocationGuard::AllocationGuard() : start_(AllocationsOnceOtherThreadsSleep()) {}

int64_t AllocationGuard::num_allocations() const { return Allocations() - start_; }

}  // namespace cistern
