#include "kernels/cuda/quantized/quantized_check.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "common/model/buffer_sizes.h"
#include "common/quant_row.h"
#include "kernels/cuda/number_types.h"
#include "kernels/cuda/quantized/launch.h"

namespace cistern::cuda {
namespace {

// Two warps of the fused kernel each go round their ring, and the second starts inside a span.
constexpr int kInputs = 17 * kQuantRun;
constexpr int kLongestSpan = 4 * kQuantRun;

// Neither the last panel nor the last block of rows is full.
constexpr int kOutputs = 48;
constexpr int kRows = kFusedRows + 16;
constexpr int kLogitsRows = 8;
constexpr int kFirstOutput = 16;
constexpr int kOutCols = kFirstOutput + kOutputs;

// Of the result, and of its terms' root sum of squares. Rounding to bf16 moves each by up to 2^-8,
// and a typical wrong term moves the result by 2^-4.5.
constexpr double kTolerance = 0x1p-6;

int Uniform(int low, int high, std::minstd_rand& random) {
  return std::uniform_int_distribution(low, high)(random);
}

// The scales and minimums have few enough bits for every scale type.
void FillRow(const QuantRow<std::byte>& row, CodeType type, std::minstd_rand& random) {
  const int last_code = (1 << BitsOf(type)) - 1;
  const auto fill = [&]<typename T>(std::span<T> list, int low, int high, float unit = 1) {
    for (T& each : list)
      each = static_cast<T>(static_cast<float>(Uniform(low, high, random)) * unit);
  };
  fill(row.scales, 32, 127, 0x1p-14F);
  fill(row.minimums, -127, 127, 0x1p-10F);
  fill(row.codes, 0, last_code);
  fill(row.zero_points, 0, last_code);
  fill(row.steps, -15, 15);
  fill(row.minimum_steps, -15, 15);
  if (type != CodeType::kFp8) return;
  std::ranges::replace_if(row.codes, [](uint8_t code) { return (code & 0x7FU) == 0x7FU; }, 0);
}

// One random problem, on the host and on the device.
template <typename T>
class Trial {
 public:
  Trial(cudaStream_t stream, MatMuls& cublas, const QuantizedProducts& products, DType dtype)
      : stream_(stream), cublas_(cublas), products_(products), dtype_(dtype) {}

  absl::Status Upload(const QuantFormat& format, bool is_reordered) {
    std::minstd_rand random(1);
    std::iota(order_.begin(), order_.end(), 0);
    std::vector<TokenId> tokens(order_.begin(), order_.begin() + kOutputs);
    if (is_reordered) {
      std::ranges::shuffle(order_, random);
      order_.back() = -1;
    }
    // Each row is integers up to 7 times a power of two, so rounding it to E4M3 changes nothing.
    for (size_t i = 0; i < x_.size(); ++i) {
      const int integer = i % kInputs == 0 ? 7 : Uniform(-7, 7, random);
      x_[i] = std::ldexp(static_cast<float>(integer), -static_cast<int>(3 + (i / kInputs % 4)));
    }
    for (float& term : bias_) term = static_cast<float>(Uniform(-8, 8, random));

    const int64_t row_bytes = UnpackedRowBytes(format, kInputs);
    std::vector<std::byte> rows(kOutputs * row_bytes);
    for (int row = 0; row < kOutputs; ++row) {
      FillRow(QuantRow(std::span(rows), format, kInputs, row), format.code, random);
      Dequantize(std::span(rows).subspan(row * row_bytes), format,
                 std::span(weights_).subspan(row * kInputs, kInputs));
    }
    matrix_ = {
        .format = StorageFormat::kQuantized, .rows = kOutputs, .cols = kInputs, .quant = format};
    ASSIGN_OR_RETURN(
        matrix_.data,
        Put(std::vector<std::byte>(PackedMatrixBytes(kOutputs, kInputs, matrix_.format, format))));
    if (is_reordered) {
      ASSIGN_OR_RETURN(matrix_.input_order, Put(order_));
    }
    ASSIGN_OR_RETURN(device_x_, Put(std::vector<T>(x_.begin(), x_.end())));
    ASSIGN_OR_RETURN(device_bias_, Put(bias_));
    ASSIGN_OR_RETURN(device_tokens_, Put(tokens));
    return PackThrough(stream_, products_.scratch, rows, /*first_row=*/0, matrix_);
  }

  absl::StatusOr<bool> LooksUp() {
    std::vector<float> found(weights_.size());
    EmbedQuantized(stream_, matrix_, {0, kOutputs}, device_tokens_, /*scale=*/1,
                   {products_.scratch.data(), DType::kF32, kOutputs, kInputs});
    RETURN_IF_ERROR(Get(products_.scratch.data(), found));
    return found == weights_;
  }

  // A head's product is in f32, has no bias, and never takes the FP8 path.
  absl::StatusOr<bool> Multiplies(QuantizedPath path) {
    ASSIGN_OR_RETURN(const bool is_right, MultipliesInto<T>(dtype_, kRows, path));
    if (!is_right || path == QuantizedPath::kFp8) return is_right;
    return MultipliesInto<float>(DType::kF32, kLogitsRows, path);
  }

 private:
  // The columns before the band must stay as they are.
  template <typename Result>
  absl::StatusOr<bool> MultipliesInto(DType result_type, int rows, QuantizedPath path) {
    const bool has_bias = result_type != DType::kF32;
    std::vector<Result> results(rows * kOutCols, Result(0.0F));
    ASSIGN_OR_RETURN(Result* const place, Put(results));
    const Columns out = {
        {reinterpret_cast<std::byte*>(place), result_type, rows, kOutCols}, kFirstOutput, kOutputs};
    if (path == QuantizedPath::kFp8) {
      ASSIGN_OR_RETURN(const bool has_algorithm, cublas_.HasFp8(kInputs, out));
      if (!has_algorithm) return false;
    }
    RETURN_IF_ERROR(products_.Run(stream_, cublas_, path,
                                  {reinterpret_cast<std::byte*>(device_x_), dtype_, rows, kInputs},
                                  matrix_, has_bias ? device_bias_ : nullptr, out));
    RETURN_IF_ERROR(Get(place, results));
    for (int i = 0; i < rows * kOutCols; ++i) {
      if (!IsRight(results[i], i / kOutCols, i % kOutCols, has_bias)) return false;
    }
    return true;
  }

  // Takes the memory from the start of the products' scratch.
  template <typename Number>
  absl::StatusOr<Number*> Put(const std::vector<Number>& list) {
    const size_t bytes = std::span(list).size_bytes();
    std::byte* place = products_.scratch.data();
    products_.scratch = products_.scratch.subspan(RoundUp<size_t>(bytes, kRegionAlignment));
    RETURN_IF_ERROR(cuda::Upload(stream_, list.data(), place, bytes));
    RETURN_IF_ERROR(Wait(stream_));
    return reinterpret_cast<Number*>(place);
  }

  template <typename Number>
  absl::Status Get(const void* place, std::vector<Number>& list) {
    RETURN_IF_ERROR(Check(cudaGetLastError(), "checking the kernels for quantised weights"));
    RETURN_IF_ERROR(Download(stream_, place, list.data(), std::span(list).size_bytes()));
    return Wait(stream_);
  }

  bool IsRight(float result, int row, int col, bool has_bias) const {
    if (col < kFirstOutput) return result == 0;
    double sum = 0;
    double squares = 0;
    for (int i = 0; i < kInputs; ++i) {
      if (order_[i] < 0) continue;
      const double term =
          double{x_[(row * kInputs) + order_[i]]} * weights_[((col - kFirstOutput) * kInputs) + i];
      sum += term;
      squares += term * term;
    }
    const double expected = sum + (has_bias ? bias_[col] : 0);
    return std::abs(result - expected) <= kTolerance * (std::abs(expected) + std::sqrt(squares));
  }

  cudaStream_t stream_;
  MatMuls& cublas_;
  QuantizedProducts products_;
  DType dtype_;

  std::vector<float> weights_ = std::vector<float>(kOutputs * kInputs);
  std::vector<float> x_ = std::vector<float>(kRows * kInputs);
  std::vector<float> bias_ = std::vector<float>(kOutCols);
  std::vector<int> order_ = std::vector<int>(kInputs);

  Matrix matrix_;
  T* device_x_ = nullptr;
  const float* device_bias_ = nullptr;
  const TokenId* device_tokens_ = nullptr;
};

template <typename T>
absl::StatusOr<QuantizedVerdict> TryPaths(cudaStream_t stream, MatMuls& cublas,
                                          const QuantizedProducts& products, DType dtype,
                                          const Matrix& like) {
  const bool is_reordered = like.input_order != nullptr;
  QuantFormat format = like.quant;
  format.span = format.span >= like.cols ? kInputs : std::min(format.span, kLongestSpan);
  Trial<T> trial(stream, cublas, products, dtype);
  RETURN_IF_ERROR(trial.Upload(format, is_reordered));

  QuantizedVerdict verdict;
  ASSIGN_OR_RETURN(verdict.look_up, trial.LooksUp());
  ASSIGN_OR_RETURN(verdict.unpacked, trial.Multiplies(QuantizedPath::kUnpacked));
  if (products.may_fuse) {
    RETURN_IF_ERROR(Check(PrepareFusedProduct(dtype, format.code), "preparing the matmul kernels"));
    ASSIGN_OR_RETURN(verdict.fused, trial.Multiplies(QuantizedPath::kFused));
  }
  if (products.may_use_fp8 && !is_reordered && IsFp8ByRow(format, kInputs)) {
    ASSIGN_OR_RETURN(verdict.fp8, trial.Multiplies(QuantizedPath::kFp8));
  }
  return verdict;
}

}  // namespace

absl::StatusOr<QuantizedVerdict> CheckQuantized(cudaStream_t stream, MatMuls& cublas,
                                                QuantizedProducts products, DType dtype,
                                                const Matrix& like) {
  CISTERN_CHECK(std::ssize(products.scratch) >= kMinCudaBandScratchBytes);
  products.scratch = products.scratch.first(kMinCudaBandScratchBytes);
  products.max_rows = kRows;
  const auto try_paths = With16BitType(dtype, []<typename T>(T) { return &TryPaths<T>; });
  const absl::StatusOr<QuantizedVerdict> verdict = try_paths(stream, cublas, products, dtype, like);
  cublas.ForgetShapes();
  return verdict;
}

}  // namespace cistern::cuda
