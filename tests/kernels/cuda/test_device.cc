// The CUDA back end, in both of its types, on the first GPU or on the simulator.
#include "tests/kernels/test_device.h"

#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "common/model/memory/bands.h"
#include "common/model/memory/cuda_needs.h"
#include "kernels/cuda/cuda_backend.h"

namespace cistern::test_device {
namespace {

void Check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "CUDA failed: %s\n", cudaGetErrorString(error));
  std::abort();
}

// The back end's stream does not wait for the default one.
void CheckAndWait(cudaError_t error) {
  Check(error);
  Check(cudaDeviceSynchronize());
}

// A back end whose tensor-core attention is wrong falls back to the plain twin, and would pass
// every other test. So the one in use must be the one that was meant.
std::string Warning() {
  const char* broken = std::getenv("GPUSIM_BREAK");
  const bool plain = broken != nullptr && std::string_view(broken) == "mma";
  return plain ? "plain kernel runs in its place" : "";
}

BackendKind KindFor(const char* name, DType dtype) {
  return {.name = name,
          .description = " attention, graphs",
          .warning = Warning(),
          .device = DeviceKind::kCuda,
          .operand_dtype = dtype,
          .weight_dtypes = {dtype},
          .kv_dtypes = {dtype},
          .width_multiple = 8};
}

bool HasSimulatorsName() {
  cudaDeviceProp properties{};
  Check(cudaGetDeviceProperties(&properties, 0));
  return std::string_view(properties.name).find("gpusim") != std::string_view::npos;
}

}  // namespace

std::vector<BackendKind> Kinds() {
  return {KindFor("CudaBf16", DType::kBf16), KindFor("CudaF16", DType::kF16)};
}

bool IsSimulated() {
  static const bool kSimulated = HasSimulatorsName();
  return kSimulated;
}

// With what a reordered quantised matrix needs, of 256 rows as wide as the model. A larger one
// takes several slabs.
size_t ScratchBytes(const ModelSpec& spec, const Capacity& capacity) {
  const Band band = {.rows = 256,
                     .cols = spec.hidden_size,
                     .format = StorageFormat::kQuantized,
                     .input_order = {.bytes = 1}};
  return LayOutCudaScratch(spec, capacity).size_bytes() + CudaBandScratchBytes(band, capacity);
}

int LogitsTileRows(const Capacity& capacity) { return CudaLogitsTileRows(capacity); }

absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(const BackendKind& /*kind*/,
                                                     const ModelSpec& spec,
                                                     const Capacity& capacity,
                                                     std::span<std::byte> scratch) {
  return MakeCudaBackend(/*ordinal=*/0, spec, capacity, scratch);
}

std::byte* Allocate(size_t num_bytes) {
  void* data = nullptr;
  Check(cudaMalloc(&data, num_bytes));
  return static_cast<std::byte*>(data);
}

void Free(std::byte* data) { Check(cudaFree(data)); }

void Fill(std::span<std::byte> to, std::byte value) {
  CheckAndWait(cudaMemset(to.data(), std::to_integer<int>(value), to.size()));
}

void Upload(std::span<const std::byte> bytes, std::byte* to) {
  CheckAndWait(cudaMemcpy(to, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
}

void Download(std::span<const std::byte> bytes, std::byte* to) {
  Check(cudaMemcpy(to, bytes.data(), bytes.size(), cudaMemcpyDeviceToHost));
}

}  // namespace cistern::test_device
