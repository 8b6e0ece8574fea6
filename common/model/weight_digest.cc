#include "common/model/weight_digest.h"

#include <xxhash.h>

// Gives the same hashes with the widest vectors that the CPU has.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

#include <algorithm>
#include <vector>

#include "common/model/part_reader.h"
#include "common/model/quantized/quantized_tensor.h"
#include "common/units.h"

namespace cistern {
namespace {

// Odd, so that no two places share a seed, and large, so that neighbours' seeds are unlike.
constexpr uint64_t kSeedStep = 0x9E3779B97F4A7C15;

uint64_t SeedOf(const WeightPart& part) {
  // The same codes have other values in a type with other levels.
  const uint64_t type = part.quantized == nullptr
                            ? HashBytes(NameOf(part.format))
                            : static_cast<uint64_t>(part.quantized->traits().format.code);
  return HashBytes(part.name, type);
}

}  // namespace

uint64_t HashBytes(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

void WeightDigest::AddRows(const Weight& weight, const WeightPart& part, int first_row,
                           std::span<const std::byte> rows) {
  const uint64_t tensor_seed = SeedOf(part);
  const bool is_plain = part.quantized == nullptr;
  const int first_col = is_plain ? part.first_tensor_col : 0;
  const int piece_cols = is_plain && weight.col_run != 0 ? weight.col_run : weight.cols;
  const size_t piece_bytes = RowBytesAsRead(part, piece_cols);
  uint64_t sum = 0;
  for (uint64_t row = part.first_tensor_row + first_row; !rows.empty(); ++row) {
    for (int col = 0; col < weight.cols; col += piece_cols) {
      const uint64_t place = (row << 32U) + first_col + col;
      sum += XXH3_64bits_withSeed(rows.data(), piece_bytes, tensor_seed + (place * kSeedStep));
      rows = rows.subspan(piece_bytes);
    }
  }
  held += sum;
  if (!part.is_copy) share += sum;
}

void WeightDigest::AddColumnSpans(const WeightPart& part, std::span<const int> spans) {
  const uint64_t hash = XXH3_64bits_withSeed(spans.data(), spans.size_bytes(), ~SeedOf(part));
  held += hash;
  if (!part.is_copy && part.first_tensor_row == 0) share += hash;
}

absl::StatusOr<WeightDigest> ReadDigest(const ModelLayout& model,
                                        absl::FunctionRef<absl::Status()> check_stop) {
  ASSIGN_OR_RETURN(const std::vector<InputFile> files, InputFile::OpenAll(model.files));
  WeightDigest digest;
  std::vector<std::byte> buffer;
  for (const Weight& weight : model.weights) {
    for (const WeightPart& part : weight.parts) {
      if (part.quantized != nullptr && part.quantized->traits().has_scattered_spans) {
        ASSIGN_OR_RETURN(const std::vector<int> spans, part.quantized->ReadColumnSpans(files));
        digest.AddColumnSpans(part, spans);
      }
      const int64_t row_bytes = RowBytesAsRead(part, weight.cols);
      // Transposed codes take a read for each column, and a row has only four bits of it.
      const bool wants_more = part.quantized != nullptr && IsTransposed(part);
      const auto batch_rows = static_cast<int>(CeilDiv(wants_more ? 4 * kMiB : kMiB, row_bytes));
      for (int row = 0; row < part.rows; row += batch_rows) {
        RETURN_IF_ERROR(check_stop());
        buffer.resize(std::min(batch_rows, part.rows - row) * row_bytes);
        RETURN_IF_ERROR(ReadRows(files, part, row, weight.cols, buffer));
        digest.AddRows(weight, part, row, buffer);
      }
    }
  }
  return digest;
}

}  // namespace cistern
