#include "worker/model/part_loader.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "common/model/buffer_sizes.h"
#include "common/model/part_reader.h"
#include "common/model/quantized/column_cut.h"
#include "common/quant_row.h"
#include "worker/model/convert.h"
#include "worker/model/quantizer.h"

namespace cistern {
namespace {

// Calls `load` for each batch of the part's rows. A row takes `row_bytes` of the buffer.
absl::Status ForEachBatch(const WeightPart& part, int64_t row_bytes, int64_t buffer_bytes,
                          absl::FunctionRef<absl::Status(int first_row, int count)> load) {
  auto batch_rows = static_cast<int>(std::min<int64_t>(part.rows, buffer_bytes / row_bytes));
  if (batch_rows == 0) return Invalid("{}: rows of {} bytes are too long", part.name, row_bytes);
  if (batch_rows > kMatrixRowAlignment) batch_rows -= batch_rows % kMatrixRowAlignment;
  for (int row = 0; row < part.rows; row += batch_rows) {
    RETURN_IF_ERROR(load(row, std::min(batch_rows, part.rows - row)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status PartLoader::Load(const Weight& weight, const WeightPart& part, const Band& band,
                              std::span<std::byte> buffer, std::span<std::byte> place,
                              StoreRows store) {
  if (part.quantized != nullptr) return LoadQuantized(weight, part, band, buffer, place, store);
  if (band.format == StorageFormat::kQuantized) {
    return LoadAndQuantize(weight, part, band.quant, buffer, store);
  }
  return LoadPlain(weight, part, band.format, buffer, store);
}

absl::Status PartLoader::LoadPlain(const Weight& weight, const WeightPart& part,
                                   StorageFormat format, std::span<std::byte> buffer,
                                   StoreRows store) {
  const bool converted = part.format != format;
  const int64_t widest_bytes = BytesOf(converted ? StorageFormat::kF32 : format, weight.cols);
  return ForEachBatch(part, widest_bytes, std::ssize(buffer), [&](int row, int count) {
    const auto rows_as = [&](StorageFormat as) {
      return buffer.first(count * BytesOf(as, weight.cols));
    };
    RETURN_IF_ERROR(ReadBatch(weight, part, row, rows_as(part.format), [](int, auto) {}));
    if (converted) ConvertInPlace(part.format, format, rows_as(StorageFormat::kF32));
    return store(row, rows_as(format));
  });
}

absl::Status PartLoader::LoadQuantized(const Weight& weight, const WeightPart& part,
                                       const Band& band, std::span<std::byte> buffer,
                                       std::span<std::byte> place, StoreRows store) {
  ColumnCut cut(part.quantized->traits(), part.first_tensor_col, weight.cols);
  if (part.quantized->traits().has_scattered_spans) {
    ASSIGN_OR_RETURN(const std::vector<int> spans, part.quantized->ReadColumnSpans(files_));
    digest_.AddColumnSpans(part, spans);
    RETURN_IF_ERROR(WithContext(cut.Gather(spans), "tensor " + part.name));
    RETURN_IF_ERROR(
        backend_.Store(std::as_bytes(cut.input_order()), band.input_order.In(place).data()));
  }
  const int64_t whole_bytes = RowBytesAsRead(part, weight.cols);
  const int64_t cut_bytes = cut.changes_rows() ? UnpackedRowBytes(band.quant, band.cols) : 0;
  return ForEachBatch(part, whole_bytes + cut_bytes, std::ssize(buffer), [&](int row, int count) {
    const std::span<std::byte> whole_rows = buffer.first(count * whole_bytes);
    const std::span<std::byte> cut_rows = buffer.subspan(whole_rows.size(), count * cut_bytes);
    const auto cut_each = [&](int first, std::span<const std::byte> rows) {
      for (int64_t i = 0; cut.changes_rows() && i < std::ssize(rows) / whole_bytes; ++i) {
        cut.Apply(rows.subspan(i * whole_bytes), cut_rows.subspan((first + i) * cut_bytes));
      }
    };
    RETURN_IF_ERROR(ReadBatch(weight, part, row, whole_rows, cut_each));
    return store(row, cut.changes_rows() ? cut_rows : whole_rows);
  });
}

// Quantising costs far more than reading, so it has short tasks of its own.
absl::Status PartLoader::LoadAndQuantize(const Weight& weight, const WeightPart& part,
                                         const QuantFormat& format, std::span<std::byte> buffer,
                                         StoreRows store) {
  constexpr int kTaskWeights = 8192;
  const int task_rows = CeilDiv(kTaskWeights, weight.cols);
  const int64_t plain_bytes = RowBytesAsRead(part, weight.cols);
  const int64_t quant_bytes = UnpackedRowBytes(format, weight.cols);
  return ForEachBatch(part, plain_bytes + quant_bytes, std::ssize(buffer), [&](int row, int count) {
    const std::span<std::byte> plain = buffer.first(count * plain_bytes);
    const std::span<std::byte> quantized = buffer.subspan(plain.size(), count * quant_bytes);
    RETURN_IF_ERROR(ReadBatch(weight, part, row, plain, [](int, auto) {}));
    backend_.RunLoadTasks(CeilDiv(count, task_rows), [&](int task) {
      for (int i = task * task_rows; i < std::min(count, (task + 1) * task_rows); ++i) {
        Quantize(weight, part.first_row + row + i, plain.subspan(i * plain_bytes, plain_bytes),
                 part.format, format, quantized.subspan(i * quant_bytes));
      }
    });
    return store(row, quantized);
  });
}

void PartLoader::Quantize(const Weight& weight, int row, std::span<const std::byte> numbers,
                          StorageFormat from, const QuantFormat& format,
                          std::span<std::byte> out) const {
  QuantizeRow(numbers, from, format, out,
              weight.role == WeightRole::kDown ? mlp_factors_ : std::span<const float>());
  const int64_t up_row = row - (weight.rows - std::ssize(mlp_factors_));
  if (weight.role != WeightRole::kGateUp || up_row < 0) return;
  for (float& scale : QuantRow(out, format, weight.cols).scales) scale /= mlp_factors_[up_row];
}

// Each task hashes and finishes what it has just read, while that is in its core's cache.
absl::Status PartLoader::ReadBatch(const Weight& weight, const WeightPart& part, int first_row,
                                   std::span<std::byte> out, Finish finish) {
  constexpr int64_t kTaskBytes = 128 * kKiB;
  const int64_t row_bytes = RowBytesAsRead(part, weight.cols);
  const auto num_rows = static_cast<int>(std::ssize(out) / row_bytes);
  // Transposed rows take a read for each column, however few they are.
  const int task_rows =
      IsTransposed(part) ? num_rows : static_cast<int>(CeilDiv(kTaskBytes, row_bytes));
  std::mutex mutex;
  absl::Status status;
  backend_.RunLoadTasks(CeilDiv(num_rows, task_rows), [&](int task) {
    const int row = task * task_rows;
    const auto rows = out.subspan(row * row_bytes, std::min(task_rows, num_rows - row) * row_bytes);
    const absl::Status read = ReadRows(files_, part, first_row + row, weight.cols, rows);
    WeightDigest own;
    own.AddRows(weight, part, first_row + row, rows);
    if (read.ok()) finish(row, rows);
    const std::scoped_lock lock(mutex);
    status.Update(read);
    digest_.Add(own);
  });
  return status;
}

}  // namespace cistern
