#include "kernels/cuda/probe.h"

#include <array>

#include "common/model/memory/cuda_needs.h"
#include "kernels/cuda/cuda_arena.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/matmul/matmul.h"

namespace cistern::cuda {
namespace {

absl::Status SquareSomeNumbers(std::byte* memory) {
  std::array<float, 8> numbers = {1, 2, 3, 4, 5, 6, 7, 8};
  RETURN_IF_ERROR(Upload(nullptr, numbers.data(), memory, sizeof(numbers)));
  ScaleColumns({}, reinterpret_cast<const float*>(memory), {memory, DType::kF32, 1, 8});
  RETURN_IF_ERROR(Check(cudaGetLastError(), "launching a kernel"));
  RETURN_IF_ERROR(Download(nullptr, memory, numbers.data(), sizeof(numbers)));
  RETURN_IF_ERROR(Wait(nullptr));
  if (numbers == std::array<float, 8>{1, 4, 9, 16, 25, 36, 49, 64}) return absl::OkStatus();
  return absl::InternalError("a kernel gave wrong results on the GPU");
}

}  // namespace

absl::StatusOr<Gpu> TryGpu(int ordinal) {
  ASSIGN_OR_RETURN(Gpu gpu, OpenGpu(ordinal));
  ASSIGN_OR_RETURN(const auto arena, MakeCudaArena(ordinal, {.offset = kCudaPageBytes}));
  RETURN_IF_ERROR(SquareSomeNumbers(arena->bytes().data()));
  RETURN_IF_ERROR(MatMuls::Open({}, /*batch_invariant=*/false).status());
  return gpu;
}

}  // namespace cistern::cuda
