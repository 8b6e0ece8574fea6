#include "scheduler/api/tls_memory.h"

#include "common/units.h"

#include <malloc.h>
#include <openssl/crypto.h>

#include <atomic>
#include <cstdlib>
#include <limits>

namespace cistern {
namespace {

// Smaller allocations are counted but never refused, as every digest makes one. A connection
// cannot begin without a buffer, so refusing those is enough.
constexpr size_t kMinBufferBytes = 4 * kKiB;

// OpenSSL takes a third more than it needs, so this admits a handshake message of 24 KiB.
constexpr size_t kMaxBufferBytes = 32 * kKiB;

constexpr int64_t kHandshakeRoomBytes = kMiB;

// OpenSSL passes its allocator no context.
// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables)
std::atomic<size_t> max_buffer_bytes = std::numeric_limits<size_t>::max();
thread_local int64_t used_bytes = 0;
thread_local int64_t limit_bytes = std::numeric_limits<int64_t>::max();
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

// With the allocator's header.
int64_t SizeOf(void* block) {
  return block == nullptr ? 0 : static_cast<int64_t>(malloc_usable_size(block) + sizeof(size_t));
}

bool MayAllocate(size_t size) {
  if (size < kMinBufferBytes) return true;
  return size <= max_buffer_bytes && used_bytes + static_cast<int64_t>(size) <= limit_bytes;
}

void Free(void* block, const char* /*file*/, int /*line*/) {
  used_bytes -= SizeOf(block);
  std::free(block);
}

void* Reallocate(void* block, size_t size, const char* file, int line) {
  if (size == 0) Free(block, file, line);
  if (size == 0 || !MayAllocate(size)) return nullptr;
  const int64_t old_bytes = SizeOf(block);
  void* const moved = std::realloc(block, size);
  if (moved != nullptr) used_bytes += SizeOf(moved) - old_bytes;
  return moved;
}

void* Allocate(size_t size, const char* file, int line) {
  return Reallocate(nullptr, size, file, line);
}

}  // namespace

absl::Status TakeOverTlsHeap() {
  if (CRYPTO_set_mem_functions(Allocate, Reallocate, Free) == 1) return absl::OkStatus();
  return absl::InternalError("cannot bound the memory of TLS, as OpenSSL is already in use");
}

void LimitTlsBuffers() { max_buffer_bytes = kMaxBufferBytes; }

void LimitThreadTlsHeap(int64_t bytes) { limit_bytes = bytes; }

bool ThreadTlsHeapHasRoom() { return used_bytes + kHandshakeRoomBytes <= limit_bytes; }

bool ThreadTlsHeapIsFull() { return used_bytes > limit_bytes; }

}  // namespace cistern
