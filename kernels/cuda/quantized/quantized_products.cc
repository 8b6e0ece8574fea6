#include "kernels/cuda/quantized/quantized_products.h"

#include <algorithm>
#include <bit>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/quantized/launch.h"
#include "kernels/cuda/quantized/packed_matrix.h"

namespace cistern::cuda {
namespace {

// Unpacking writes and reads again what a 16-bit matrix would only read, so it pays only where the
// fused kernel would pass over the weights more than twice. That is an estimate, not a measurement.
constexpr int kMostFusedRows = 2 * kFusedRows;

absl::Status MultiplyBySlabs(cudaStream_t stream, MatMuls& cublas, std::span<std::byte> room,
                             Tensor x, const Matrix& weight, const float* bias, Columns out) {
  const int64_t panel_bytes = int64_t{kPanelRows} * weight.cols * BytesOf(x.dtype);
  const auto most_panels = static_cast<int>(
      std::min(std::ssize(room), CudaSlabBytes(out.count, weight.cols)) / panel_bytes);
  CISTERN_CHECK(most_panels > 0);
  // Slabs of about one size leave no short one at the end.
  const int num_panels = CeilDiv(out.count, kPanelRows);
  const int slab_rows = kPanelRows * CeilDiv(num_panels, CeilDiv(num_panels, most_panels));
  for (int first = 0; first < out.count; first += slab_rows) {
    const Tensor slab = {room.data(), x.dtype, std::min(slab_rows, out.count - first), weight.cols};
    UnpackRows(stream, weight, first, slab);
    RETURN_IF_ERROR(cublas.Run(stream, x, slab, {out.whole, out.first + first, slab.rows}));
  }
  if (bias != nullptr) AddBias(stream, bias, out);
  return absl::OkStatus();
}

// cuBLASLt takes a scale for each row only on Hopper. So it multiplies bare levels, which it can do
// on every GPU that has FP8, and a kernel of ours applies the scales.
absl::Status MultiplyInFp8(cudaStream_t stream, MatMuls& cublas, std::span<std::byte> room,
                           Tensor x, const Matrix& weight, const float* bias, Columns out) {
  RegionCursor cursor;
  const Fp8Rows rows = {cursor.Take(x.rows, x.cols).In(room).data(),
                        cursor.Take(x.rows, sizeof(float)).In<float>(room).data()};
  // No term is above 448 * 448, so no sum overflows f16 once it is divided by this.
  const auto divisor = static_cast<float>(4 * std::bit_ceil(static_cast<uint32_t>(x.cols)));
  RoundRowsToFp8(stream, x, rows);
  RETURN_IF_ERROR(cublas.RunFp8(stream, rows.codes, weight.data, x.cols, 1 / divisor, out));
  ScaleFp8Product(stream, divisor, rows.scales, weight, bias, out);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<QuantizedPath> QuantizedProducts::PathFor(MatMuls& cublas, const Matrix& weight,
                                                         Columns out) const {
  const int rows = out.whole.rows;
  if (batch_invariant) return may_fuse ? QuantizedPath::kFused : QuantizedPath::kUnpacked;
  // Logits, which are f32, are not worth the error of rounded rows.
  if (may_use_fp8 && rows > kFusedRows && out.whole.dtype != DType::kF32 &&
      weight.input_order == nullptr && IsFp8ByRow(weight.quant, weight.cols)) {
    ASSIGN_OR_RETURN(const bool has_algorithm, cublas.HasFp8(weight.cols, out));
    if (has_algorithm) return QuantizedPath::kFp8;
  }
  return may_fuse && rows <= kMostFusedRows ? QuantizedPath::kFused : QuantizedPath::kUnpacked;
}

absl::Status QuantizedProducts::Run(cudaStream_t stream, MatMuls& cublas, QuantizedPath path,
                                    Tensor x, const Matrix& weight, const float* bias,
                                    Columns out) const {
  const bool is_reordered = weight.input_order != nullptr;
  const int64_t input_bytes = CudaBandInputBytes(weight.quant, weight.cols, is_reordered, max_rows);
  CISTERN_CHECK(x.rows <= max_rows && input_bytes <= std::ssize(scratch));
  if (is_reordered) {
    const Tensor reordered = {scratch.data(), x.dtype, x.rows, weight.cols};
    ReorderColumns(stream, x, weight.input_order, reordered);
    x = reordered;
  }
  switch (path) {
    case QuantizedPath::kFused:
      FusedProduct(stream, num_multiprocessors, x, weight, bias, out);
      return absl::OkStatus();
    case QuantizedPath::kUnpacked:
      return MultiplyBySlabs(stream, cublas, scratch.subspan(input_bytes), x, weight, bias, out);
    case QuantizedPath::kFp8:
      return MultiplyInFp8(stream, cublas, scratch, x, weight, bias, out);
  }
  std::abort();
}

absl::Status PackThrough(cudaStream_t stream, std::span<std::byte> staging,
                         std::span<const std::byte> rows, int first_row, const Matrix& matrix) {
  const size_t row_bytes = UnpackedRowBytes(matrix);
  const size_t batch_bytes = staging.size() / row_bytes * row_bytes;
  if (batch_bytes == 0) return Invalid("quantised rows of {} columns are too long", matrix.cols);
  for (size_t done = 0; done < rows.size(); done += batch_bytes) {
    const auto batch = staging.first(std::min(batch_bytes, rows.size() - done));
    RETURN_IF_ERROR(Upload(stream, &rows[done], batch.data(), batch.size()));
    PackQuantRows(stream, batch, first_row + static_cast<int>(done / row_bytes), matrix);
    RETURN_IF_ERROR(Check(cudaGetLastError(), "launching PackRows"));
  }
  return Wait(stream);
}

}  // namespace cistern::cuda
