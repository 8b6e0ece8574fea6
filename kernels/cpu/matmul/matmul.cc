// Shares the work of a matrix's kernel among threads.
#include "kernels/cpu/matmul/matmul.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>

#include "kernels/cpu/indexing.h"
#include "kernels/cpu/matmul/matrix_kernel.h"

namespace cistern::cpu {
namespace {

void FillWithBias(std::span<const float> bias, FloatTensor out) {
  for (int row = 0; row < out.rows; ++row) std::ranges::copy(bias, RowOf(out, row));
}

}  // namespace

void PackRows(Workspace& workspace, std::span<const std::byte> rows, int first_row,
              const Matrix& matrix) {
  const MatrixKernel& kernel = workspace.kernels().For(matrix);
  const int64_t row_bytes = UnpackedRowBytes(matrix);
  const int end_row = first_row + static_cast<int>(rows.size() / row_bytes);
  // A panel's rows share cache lines, so each panel is left to one thread.
  const int width = kernel.BestTask(matrix, /*num_rows=*/1).panel_width;
  const int first_panel = first_row / width;
  workspace.ParallelFor(CeilDiv(end_row, width) - first_panel, [&](int task, int /*thread*/) {
    const int begin = std::max(first_row, (first_panel + task) * width);
    const int end = std::min(end_row, (first_panel + task + 1) * width);
    kernel.PackRows(RowOf(rows.data(), begin - first_row, row_bytes), begin, end - begin, matrix);
  });
}

void Embed(Workspace& workspace, const Matrix& table, TokenRange own,
           std::span<const TokenId> tokens, float scale, FloatTensor out) {
  const MatrixKernel& kernel = workspace.kernels().For(table);
  workspace.ForEachRow(static_cast<int>(tokens.size()), table.cols, [&](int row) {
    std::fill_n(RowOf(out, row), out.cols, -0.0F);  // Adding to this keeps even a zero's sign.
    if (!own.Contains(tokens[row])) return;
    kernel.AddRow(table, tokens[row] - own.first, scale, RowOf(out, row));
  });
}

void AddPositions(Workspace& workspace, Batch batch, const Matrix& table, FloatTensor residual) {
  const MatrixKernel& kernel = workspace.kernels().For(table);
  workspace.ForEachRow(residual.rows, table.cols, [&](int row) {
    kernel.AddRow(table, PositionOf(SequenceOf(batch, row), row), 1, RowOf(residual, row));
  });
}

void MatMul(Workspace& workspace, FloatTensor x, const Matrix& weight, std::span<const float> bias,
            FloatTensor out, bool is_head) {
  if (x.rows == 0) return;
  const TaskShape best = workspace.kernels().For(weight).BestTask(weight, x.rows);
  // Rows are cut into equal blocks. With more blocks than threads, every thread gets the same
  // number.
  const int num_threads = workspace.num_threads();
  const int64_t num_groups = CeilDiv(x.rows, best.row_multiple);
  int num_blocks = CeilDiv(x.rows, best.max_rows);
  if (num_blocks > num_threads) num_blocks = RoundUp(num_blocks, num_threads);
  num_blocks = std::min<int>(num_blocks, num_groups);
  const auto first_row_of = [&](int block) {
    return std::min<int>(x.rows, block * num_groups / num_blocks * best.row_multiple);
  };
  // A small product has few tasks, so slices are cut to give every thread the same number.
  const int64_t num_panels = CeilDiv(weight.rows, best.panel_width);
  const int multiple = num_threads / std::gcd(num_threads, num_blocks);
  const int num_slices =
      std::min<int>(num_panels, RoundUp(CeilDiv<int>(num_panels, best.num_panels), multiple));
  const auto start_of = [&](int slice) {
    return std::min<int>(weight.rows, slice * num_panels / num_slices * best.panel_width);
  };
  std::array<int, kMaxThreads> last_block;  // The block of rows that each thread last took.
  std::fill_n(last_block.begin(), num_threads, -1);
  workspace.ParallelFor(num_blocks * num_slices, [&](int task, int thread) {
    const int block = task / num_slices;
    const bool repeats_rows = last_block[thread] == block;
    if (!repeats_rows) last_block[thread] = block;
    const int first_row = first_row_of(block);
    const int num_rows = first_row_of(block + 1) - first_row;
    const int first = start_of(task % num_slices);
    const ProductSlice slice = {
        .x = x.Rows(first_row, num_rows),
        .first_output = first,
        .num_outputs = start_of((task % num_slices) + 1) - first,
        .out = {.data = RowOf(out, first_row) + first, .rows = num_rows, .cols = out.cols},
        .add = !bias.empty(),
        .repeats_rows = repeats_rows,
        .is_head = is_head};
    if (slice.add) FillWithBias(bias.subspan(first, slice.num_outputs), slice.out);
    MatMulSlice(workspace.kernels(), slice, weight, workspace.PrivateScratch(thread));
  });
}

void MatMulSlice(const KernelChoice& kernels, const ProductSlice& slice, const Matrix& weight,
                 std::span<float> scratch) {
  kernels.For(weight).Multiply(slice, weight, scratch);
  if (weight.row_factors == nullptr) return;
  const float* factors = weight.row_factors + slice.first_output;
  for (int row = 0; row < slice.x.rows; ++row) {
    for (int i = 0; i < slice.num_outputs; ++i) RowOf(slice.out, row)[i] *= factors[i];
  }
}

}  // namespace cistern::cpu
