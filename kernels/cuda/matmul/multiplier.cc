#include "kernels/cuda/matmul/multiplier.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "common/model/region.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/number_types.h"

namespace cistern::cuda {
namespace {

// The numbers are small integers, so the host's sums are the same to the bit. The product runs on
// two blocks, so that the middle one of three tiles is shared and each block wraps around its ring.
template <typename T>
absl::StatusOr<bool> MultipliesExactly(cudaStream_t stream, HopperMatMul kernel, DType dtype,
                                       int rows, const Mirror& scratch) {
  constexpr int kOutputs = 144;
  constexpr int kInputs = 1032;
  RegionCursor cursor;
  const Region x = cursor.Take(int64_t{rows} * kInputs, sizeof(T));
  const Region weight = cursor.Take(int64_t{kOutputs} * kInputs, sizeof(T));
  const Region out = cursor.Take(int64_t{rows} * kOutputs, sizeof(float));
  kernel.num_multiprocessors = 2;
  kernel.partials = reinterpret_cast<float*>(scratch.device + cursor.Take(kMiB).offset);

  std::minstd_rand random(1);
  const auto fill = [&](Region region) {
    std::vector<int> numbers(region.bytes / sizeof(T));
    std::ranges::generate(numbers, [&] { return std::uniform_int_distribution(-8, 8)(random); });
    std::ranges::copy(numbers, region.In<T>(scratch.host).begin());
    return numbers;
  };
  const std::vector<int> inputs = fill(x);
  const std::vector<int> weights = fill(weight);
  RETURN_IF_ERROR(Upload(stream, scratch.host.data(), scratch.device, weight.end()));
  RETURN_IF_ERROR(Check(
      kernel.Launch(stream, {scratch.device + x.offset, dtype, rows, kInputs},
                    {scratch.device + weight.offset, dtype, kOutputs, kInputs}, /*bias=*/nullptr,
                    {scratch.device + out.offset, DType::kF32, rows, kOutputs}),
      "launching MatMul"));
  RETURN_IF_ERROR(
      Download(stream, scratch.device + out.offset, &scratch.host[out.offset], out.bytes));
  RETURN_IF_ERROR(Wait(stream));

  const std::span<float> results = out.In<float>(scratch.host);
  for (size_t i = 0; i < results.size(); ++i) {
    const int* row = &inputs[i / kOutputs * kInputs];
    const int sum = std::inner_product(row, row + kInputs, &weights[i % kOutputs * kInputs], 0);
    if (results[i] != static_cast<float>(sum)) return false;
  }
  return true;
}

// With many rows and small weights, merging the blocks' sums costs more than the kernel gains.
bool SuitsHopper(int rows, Tensor weight) {
  constexpr int64_t kManyWeights = 12'000'000;
  const bool is_large = int64_t{weight.rows} * weight.cols >= kManyWeights;
  return rows <= (is_large ? kMaxHopperRows : kMaxHopperRows / 2);
}

}  // namespace

absl::StatusOr<Multiplier> Multiplier::Open(std::span<std::byte> workspace, bool batch_invariant) {
  Multiplier multiplier;
  multiplier.workspace_ = workspace;
  ASSIGN_OR_RETURN(multiplier.cublas_, MatMuls::Open(workspace, batch_invariant));
  return multiplier;
}

absl::Status Multiplier::UseOwnKernels(cudaStream_t stream, const Gpu& gpu, DType dtype,
                                       std::span<std::byte> pinned) {
  uses_own_kernels_ = true;
  if (!gpu.is_hopper()) return absl::OkStatus();

  HopperMatMul kernel = {.num_multiprocessors = gpu.num_multiprocessors,
                         .partials = reinterpret_cast<float*>(workspace_.data())};
  RETURN_IF_ERROR(FindInDriver("cuTensorMapEncodeTiled", kernel.encode_tensor_map));
  RETURN_IF_ERROR(Check(HopperMatMul::Prepare(dtype), "preparing the matmul kernels"));
  const auto check = With16BitType(dtype, []<typename T>(T) { return &MultipliesExactly<T>; });
  for (const int rows : kHopperRowCounts) {
    ASSIGN_OR_RETURN(const bool exact,
                     check(stream, kernel, dtype, rows - 3, {pinned, workspace_.data()}));
    rejected_hopper_ = !exact;
    if (rejected_hopper_) return absl::OkStatus();
  }
  hopper_ = kernel;
  return absl::OkStatus();
}

absl::Status Multiplier::PackQuantized(cudaStream_t stream, std::span<const std::byte> rows,
                                       int first_row, const Matrix& matrix) {
  RETURN_IF_ERROR(quantized_.Admit(stream, cublas_, matrix));
  return PackThrough(stream, workspace_, rows, first_row, matrix);
}

absl::Status Multiplier::Run(cudaStream_t stream, Tensor x, const Matrix& matrix, const float* bias,
                             Tensor out) {
  constexpr std::string_view kWhat = "launching MatMul";
  CISTERN_CHECK(out.dtype == x.dtype || out.dtype == DType::kF32);
  const Columns own = {out, matrix.first_output, matrix.rows};
  if (matrix.format == StorageFormat::kQuantized) {
    RETURN_IF_ERROR(quantized_.Multiply(stream, cublas_, x, matrix, bias, own));
    return Check(cudaGetLastError(), kWhat);
  }
  const Tensor weight = AsTensor(matrix);
  CISTERN_CHECK(weight.dtype == x.dtype);
  // Plain bands are rare, so only cuBLAS takes them.
  const bool is_whole = own.count == out.cols;
  if (is_whole && hopper_ && SuitsHopper(x.rows, weight)) {
    return Check(hopper_->Launch(stream, x, weight, bias, out), kWhat);
  }
  if (is_whole && uses_own_kernels_ && x.rows <= kMaxFewRows) {
    MatMulOfFewRows(stream, x, weight, bias, out);
  } else {
    RETURN_IF_ERROR(cublas_.Run(stream, x, weight, own));
    if (bias != nullptr) AddBias(stream, bias, own);
  }
  return Check(cudaGetLastError(), kWhat);
}

}  // namespace cistern::cuda
