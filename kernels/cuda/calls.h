// Calling CUDA and cuBLAS: their errors as statuses, and their handles as owners.
#pragma once

#include <absl/functional/function_ref.h>
#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>
#include <type_traits>

#include "common/status.h"

namespace cistern::cuda {

// "what: reason". RESOURCE_EXHAUSTED for a lack of memory, and otherwise INTERNAL.
absl::Status Check(cudaError_t error, std::string_view what);
absl::Status Check(cublasStatus_t error, std::string_view what);

// Writes a failure to stderr. For destructors, which cannot return it.
void Report(const absl::Status& status);

template <auto kDestroy>
struct Destroyer {
  template <typename Handle>
  void operator()(Handle handle) const {
    Report(Check(kDestroy(handle), "freeing a CUDA object"));
  }
};

template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

// Calls create(&handle, args...), and takes ownership of the handle.
template <typename Owner, typename Function, typename... Args>
absl::StatusOr<Owner> Create(std::string_view what, Function create, Args... args) {
  typename Owner::pointer handle = nullptr;
  RETURN_IF_ERROR(Check(create(&handle, args...), what));
  return Owner(handle);
}

// The driver is not linked, so that the worker starts without one and can say so.
template <typename Function>
absl::Status FindInDriver(const char* name, Function*& function) {
  constexpr unsigned kApiVersion = 12000;
  void* address = nullptr;
  RETURN_IF_ERROR(Check(
      cudaGetDriverEntryPointByVersion(name, &address, kApiVersion, cudaEnableDefault, nullptr),
      name));
  function = reinterpret_cast<Function*>(address);
  return address != nullptr ? absl::OkStatus()
                            : absl::InternalError(fmt::format("the driver has no {}", name));
}

// Queue a copy.
absl::Status Upload(cudaStream_t stream, const void* host, void* device, size_t bytes);
absl::Status Download(cudaStream_t stream, const void* device, void* host, size_t bytes);
absl::Status CopyOnDevice(cudaStream_t stream, const void* from, void* to, size_t bytes);

absl::Status Wait(cudaStream_t stream);

using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

// A graph of the work that `queue` puts on the stream, none of which is run.
absl::StatusOr<Graph> Record(cudaStream_t stream, absl::FunctionRef<absl::Status()> queue);
absl::Status Replay(cudaStream_t stream, const Graph& graph);

}  // namespace cistern::cuda
