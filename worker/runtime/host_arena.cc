#include "worker/runtime/host_arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <future>
#include <system_error>
#include <vector>

#include "common/units.h"

namespace cistern {
namespace {

constexpr size_t kHugePageBytes = 2 * kMiB;

absl::Status OutOfMemory(int error, int64_t bytes) {
  const std::string reason = std::generic_category().message(error);
  return absl::ResourceExhaustedError(
      fmt::format("the system refused the worker {} MiB: {}", CeilDiv(bytes, kMiB), reason));
}

// Makes writable pages resident. Returns 0, or the number of the error.
int Touch(std::span<std::byte> pages) {
  if (madvise(pages.data(), pages.size(), MADV_POPULATE_WRITE) == 0) return 0;
  if (errno != EINVAL) return errno;

  // Linux before 5.14 does not know that advice.
  const size_t page_bytes = getpagesize();
  for (size_t offset = 0; offset < pages.size(); offset += page_bytes) {
    *static_cast<volatile std::byte*>(&pages[offset]) = std::byte{0};
  }
  return 0;
}

// Makes the pages writable, which is when the system accounts for them, and then resident.
absl::Status Commit(std::span<std::byte> pages, int num_threads) {
  if (mprotect(pages.data(), pages.size(), PROT_READ | PROT_WRITE) != 0) {
    return OutOfMemory(errno, std::ssize(pages));
  }
  // The pieces are small because a new thread cannot map its stack while another thread is faulting
  // a piece in.
  constexpr size_t kPieceBytes = 4 * kHugePageBytes;
  std::atomic<size_t> next = 0;
  std::atomic<int> failure = 0;
  const auto touch_pieces = [&] {
    while (failure == 0) {
      const size_t offset = next.fetch_add(kPieceBytes);
      if (offset >= pages.size()) return;
      const int error = Touch(pages.subspan(offset, std::min(kPieceBytes, pages.size() - offset)));
      if (error != 0) failure = error;
    }
  };
  std::vector<std::future<void>> others(num_threads - 1);
  for (std::future<void>& other : others) other = std::async(touch_pieces);
  touch_pieces();
  for (const std::future<void>& other : others) other.wait();
  return failure == 0 ? absl::OkStatus() : OutOfMemory(failure, std::ssize(pages));
}

class HostArena final : public Arena {
 public:
  HostArena(std::span<std::byte> mapping, Region releasable) : mapping_(mapping) {
    const auto address = reinterpret_cast<uintptr_t>(mapping.data());
    bytes_ = mapping.subspan(RoundUp(address, kHugePageBytes) - address, releasable.end());
    releasable_ = releasable.In(bytes_);
  }
  ~HostArena() override { munmap(mapping_.data(), mapping_.size()); }

  std::span<std::byte> bytes() const override { return bytes_; }

  absl::Status Release() override {
    if (madvise(releasable_.data(), releasable_.size(), MADV_DONTNEED) != 0) {
      return SystemError(errno, "cannot return the KV pool to the system");
    }
    // Also keeps the system from filling a huge page that is partly in the region. If it fails, the
    // pages are still gone.
    mprotect(releasable_.data(), releasable_.size(), PROT_NONE);
    return absl::OkStatus();
  }

  absl::Status Reclaim() override {
    absl::Status status = Commit(releasable_, /*num_threads=*/1);
    if (!status.ok()) Release().IgnoreError();
    return status;
  }

 private:
  std::span<std::byte> mapping_;
  std::span<std::byte> bytes_;  // The part of the mapping that starts on a huge page.
  std::span<std::byte> releasable_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Arena>> MakeHostArena(Region releasable) {
  // This only reserves addresses. Those that alignment leaves over are never made writable.
  const size_t size = releasable.end() + kHugePageBytes;
  void* start = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return OutOfMemory(errno, releasable.end());
  std::unique_ptr<Arena> arena =
      std::make_unique<HostArena>(std::span(static_cast<std::byte*>(start), size), releasable);

  // Small pages are slower, but no reason to fail.
  madvise(arena->bytes().data(), arena->bytes().size(), MADV_HUGEPAGE);
  // Touching the pages is most of a start where a virtual machine's host must first supply them.
  const int num_threads = releasable.end() < 64 * kMiB ? 1 : 4;
  RETURN_IF_ERROR(Commit(arena->bytes(), num_threads));
  return arena;
}

}  // namespace cistern
