#include "kernels/cuda/calls.h"

#include <cstdio>

namespace cistern::cuda {
namespace {

absl::Status Failure(bool out_of_memory, std::string_view what, std::string_view reason) {
  return {out_of_memory ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
          fmt::format("{}: {}", what, reason)};
}

}  // namespace

absl::Status Check(cudaError_t error, std::string_view what) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Clears the error, so that the next launch does not report it.
  return Failure(error == cudaErrorMemoryAllocation, what, cudaGetErrorString(error));
}

absl::Status Check(cublasStatus_t error, std::string_view what) {
  if (error == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  return Failure(error == CUBLAS_STATUS_ALLOC_FAILED, what, cublasLtGetStatusString(error));
}

// A lost device fails every call, and has been reported already.
void Report(const absl::Status& status) {
  if (status.ok() || cudaDeviceSynchronize() != cudaSuccess) return;
  fmt::print(stderr, "cistern-worker-cuda: {}\n", MessageOf(status));
}

absl::Status Upload(cudaStream_t stream, const void* host, void* device, size_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  return Check(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream),
               "copying to the GPU");
}

absl::Status Download(cudaStream_t stream, const void* device, void* host, size_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  return Check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream),
               "copying from the GPU");
}

absl::Status CopyOnDevice(cudaStream_t stream, const void* from, void* to, size_t bytes) {
  return Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream),
               "copying on the GPU");
}

absl::Status Wait(cudaStream_t stream) {
  return Check(cudaStreamSynchronize(stream), "waiting for the GPU");
}

absl::StatusOr<Graph> Record(cudaStream_t stream, absl::FunctionRef<absl::Status()> queue) {
  constexpr std::string_view kWhat = "recording a graph (--enforce-eager needs none)";
  RETURN_IF_ERROR(Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), kWhat));
  absl::Status status = queue();
  cudaGraph_t handle = nullptr;
  status.Update(Check(cudaStreamEndCapture(stream, &handle), kWhat));
  const Owned<cudaGraph_t, cudaGraphDestroy> recording(handle);
  RETURN_IF_ERROR(status);
  return Create<Graph>(kWhat, cudaGraphInstantiateWithFlags, recording.get(), 0);
}

absl::Status Replay(cudaStream_t stream, const Graph& graph) {
  return Check(cudaGraphLaunch(graph.get(), stream), "launching a graph");
}

}  // namespace cistern::cuda
