// Graphs hold the pool's address, so it must outlast Sleep. Only the driver's own API can keep an
// address and free what is behind it.
#include "kernels/cuda/cuda_arena.h"

#include <cuda.h>

#include "common/model/memory/cuda_needs.h"
#include "kernels/cuda/calls.h"
#include "kernels/cuda/gpu.h"

namespace cistern {
namespace cuda {
namespace {

struct Driver {
  absl::Status Load() {
    RETURN_IF_ERROR(FindInDriver("cuGetErrorString", get_error_string));
    RETURN_IF_ERROR(FindInDriver("cuMemGetAllocationGranularity", get_granularity));
    RETURN_IF_ERROR(FindInDriver("cuMemAddressReserve", reserve_addresses));
    RETURN_IF_ERROR(FindInDriver("cuMemAddressFree", free_addresses));
    RETURN_IF_ERROR(FindInDriver("cuMemCreate", create));
    RETURN_IF_ERROR(FindInDriver("cuMemRelease", release));
    RETURN_IF_ERROR(FindInDriver("cuMemMap", map));
    RETURN_IF_ERROR(FindInDriver("cuMemUnmap", unmap));
    return FindInDriver("cuMemSetAccess", set_access);
  }

  absl::Status Check(CUresult result, std::string_view what) const {
    if (result == CUDA_SUCCESS) return absl::OkStatus();
    const char* reason = nullptr;
    if (get_error_string(result, &reason) != CUDA_SUCCESS) reason = "an unknown error";
    return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                               : absl::StatusCode::kInternal,
            fmt::format("{}: {}", what, reason)};
  }

  decltype(&cuGetErrorString) get_error_string = nullptr;
  decltype(&cuMemGetAllocationGranularity) get_granularity = nullptr;
  decltype(&cuMemAddressReserve) reserve_addresses = nullptr;
  decltype(&cuMemAddressFree) free_addresses = nullptr;
  decltype(&cuMemCreate) create = nullptr;
  decltype(&cuMemRelease) release = nullptr;
  decltype(&cuMemMap) map = nullptr;
  decltype(&cuMemUnmap) unmap = nullptr;
  decltype(&cuMemSetAccess) set_access = nullptr;
};

class CudaArena final : public Arena {
 public:
  CudaArena(int ordinal, Region releasable)
      : ordinal_(ordinal),
        kept_{.region = {.bytes = releasable.offset}},
        releasable_{.region = releasable} {
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal};
  }

  ~CudaArena() override {
    if (start_ == 0) return;
    Report(Unmap(releasable_));
    Report(Unmap(kept_));
    Report(driver_.Check(driver_.free_addresses(start_, size()), "freeing the arena's addresses"));
  }

  absl::Status Open() {
    RETURN_IF_ERROR(OpenGpu(ordinal_).status());
    RETURN_IF_ERROR(driver_.Load());
    size_t page_bytes = 0;
    RETURN_IF_ERROR(driver_.Check(
        driver_.get_granularity(&page_bytes, &properties_, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
        "asking for the GPU's page size"));
    if (kCudaPageBytes % page_bytes != 0) {
      return absl::InternalError(fmt::format("the GPU's pages are of {} bytes", page_bytes));
    }
    RETURN_IF_ERROR(driver_.Check(driver_.reserve_addresses(&start_, size(), 0, 0, 0),
                                  "reserving the arena's addresses"));
    RETURN_IF_ERROR(Map(kept_));
    RETURN_IF_ERROR(Map(releasable_));
    RETURN_IF_ERROR(Check(cudaMemset(bytes().data(), 0, kept_.region.bytes), "clearing the arena"));
    return Check(cudaDeviceSynchronize(), "clearing the arena");
  }

  std::span<std::byte> bytes() const override {
    return {reinterpret_cast<std::byte*>(start_), size()};  // NOLINT(performance-no-int-to-ptr)
  }

  // Unmapping waits for no kernel, and a step that failed may have left some running.
  absl::Status Release() override {
    RETURN_IF_ERROR(Check(cudaSetDevice(ordinal_), "opening the GPU"));
    RETURN_IF_ERROR(Check(cudaDeviceSynchronize(), "waiting for the GPU"));
    return Unmap(releasable_);
  }

  absl::Status Reclaim() override { return Map(releasable_); }

 private:
  struct Part {
    Region region;
    bool mapped = false;
  };

  size_t size() const { return releasable_.region.end(); }

  // All or nothing.
  absl::Status Map(Part& part) {
    RETURN_IF_ERROR(Check(cudaSetDevice(ordinal_), "opening the GPU"));
    const auto [offset, bytes] = part.region;
    if (bytes == 0) return absl::OkStatus();
    const std::string what = fmt::format("the GPU refused the worker {} MiB", bytes / kMiB);
    CUmemGenericAllocationHandle memory = 0;
    RETURN_IF_ERROR(driver_.Check(driver_.create(&memory, bytes, &properties_, 0), what));
    absl::Status status = driver_.Check(driver_.map(start_ + offset, bytes, 0, memory, 0), what);
    part.mapped = status.ok();
    // From here on only the mapping keeps the memory.
    status.Update(driver_.Check(driver_.release(memory), what));
    if (status.ok()) {
      const CUmemAccessDesc access = {properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
      status = driver_.Check(driver_.set_access(start_ + offset, bytes, &access, 1), what);
    }
    if (!status.ok()) status.Update(Unmap(part));
    return status;
  }

  absl::Status Unmap(Part& part) {
    if (!part.mapped) return absl::OkStatus();
    RETURN_IF_ERROR(Check(cudaSetDevice(ordinal_), "opening the GPU"));
    RETURN_IF_ERROR(driver_.Check(driver_.unmap(start_ + part.region.offset, part.region.bytes),
                                  "returning memory to the GPU"));
    part.mapped = false;
    return absl::OkStatus();
  }

  int ordinal_;
  Driver driver_;
  CUmemAllocationProp properties_{};
  CUdeviceptr start_ = 0;
  Part kept_;
  Part releasable_;
};

}  // namespace
}  // namespace cuda

absl::StatusOr<std::unique_ptr<Arena>> MakeCudaArena(int ordinal, Region releasable) {
  auto arena = std::make_unique<cuda::CudaArena>(ordinal, releasable);
  RETURN_IF_ERROR(arena->Open());
  return arena;
}

}  // namespace cistern
