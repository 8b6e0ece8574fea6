#include "grammar/match/heap_meter.h"

#include <malloc.h>

#include <new>

namespace cistern {
namespace {

int64_t held_bytes = 0;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

int64_t BlockBytes(void* block) {
  return static_cast<int64_t>(malloc_usable_size(block) + sizeof(size_t));
}

}  // namespace

int64_t HeldBytes() { return held_bytes; }

void CountHeldBytes(int64_t bytes) { held_bytes += bytes; }

}  // namespace cistern

// The forms for arrays, and those that do not throw, call these.

void* operator new(size_t size) {
  void* block = malloc(size);
  if (block == nullptr) {
    if (const std::new_handler handler = std::get_new_handler()) handler();
    throw std::bad_alloc();
  }
  cistern::held_bytes += cistern::BlockBytes(block);
  return block;
}

void operator delete(void* block) noexcept {
  if (block != nullptr) cistern::held_bytes -= cistern::BlockBytes(block);
  free(block);
}

void operator delete(void* block, size_t) noexcept { operator delete(block); }
