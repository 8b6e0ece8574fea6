#include "worker/runtime/host_arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <future>
#include <system_error>
#include <vector>

#include "common/units.h"

namespace cistern {
namespace {

constexpr size_t kHugePageBytes = 2 * kMiB;

absl::Status OutOfMemory(int64_t bytes) {
  const std::string reason = std::generic_category().message(errno);
  return absl::ResourceExhaustedError(
      fmt::format("the system refused the worker {} MiB: {}", CeilDiv(bytes, kMiB), reason));
}

// Makes the pages writable, which is when the system accounts for them, and then resident.
absl::Status Commit(std::span<std::byte> pages) {
  if (mprotect(pages.data(), pages.size(), PROT_READ | PROT_WRITE) != 0) {
    return OutOfMemory(std::ssize(pages));
  }
  if (madvise(pages.data(), pages.size(), MADV_POPULATE_WRITE) == 0) return absl::OkStatus();
  if (errno != EINVAL) return OutOfMemory(std::ssize(pages));

  // Linux before 5.14 does not know that advice.
  const size_t page_bytes = getpagesize();
  for (size_t offset = 0; offset < pages.size(); offset += page_bytes) {
    *static_cast<volatile std::byte*>(&pages[offset]) = std::byte{0};
  }
  return absl::OkStatus();
}

// Touching the pages is most of a start where a virtual machine's host must first supply them.
absl::Status CommitOnSeveralThreads(std::span<std::byte> pages) {
  constexpr size_t kNumThreads = 4;
  constexpr size_t kMinShareBytes = 64 * kMiB;
  const size_t share =
      std::max(kMinShareBytes, RoundUp(CeilDiv(pages.size(), kNumThreads), kHugePageBytes));
  std::vector<std::future<absl::Status>> others;
  for (; pages.size() > share; pages = pages.subspan(share)) {
    others.push_back(std::async(Commit, pages.first(share)));
  }
  absl::Status status = Commit(pages);
  for (std::future<absl::Status>& other : others) status.Update(other.get());
  return status;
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
    absl::Status status = Commit(releasable_);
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
  // Only addresses so far. Those that alignment leaves over are never made writable.
  const size_t size = releasable.end() + kHugePageBytes;
  void* start = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return OutOfMemory(releasable.end());
  std::unique_ptr<Arena> arena =
      std::make_unique<HostArena>(std::span(static_cast<std::byte*>(start), size), releasable);

  // Small pages are slower, but no reason to fail.
  madvise(arena->bytes().data(), arena->bytes().size(), MADV_HUGEPAGE);
  RETURN_IF_ERROR(CommitOnSeveralThreads(arena->bytes()));
  return arena;
}

}  // namespace cistern
