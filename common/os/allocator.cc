#include "common/os/allocator.h"

#include <malloc.h>

#include "common/units.h"

namespace cistern {

void ConfigureAllocator() {
  mallopt(M_ARENA_MAX, 1);
  // Setting the threshold also stops glibc from raising it, up to 32 MiB, as buffers are freed.
  mallopt(M_MMAP_THRESHOLD, 128 * kKiB);
  mallopt(M_TRIM_THRESHOLD, kMiB);
}

void ReturnFreeHeap() { malloc_trim(0); }

}  // namespace cistern
