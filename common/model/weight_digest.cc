#include "common/model/weight_digest.h"

#include <xxhash.h>

// Gives the same hashes with the widest vectors that the CPU has.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/model/part_reader.h"
#include "common/units.h"

namespace cistern {
namespace {

// Odd, so that no two places share a seed, and large, so that neighbours' seeds are unlike.
constexpr uint64_t kSeedStep = 0x9E3779B97F4A7C15;

}  // namespace

uint64_t HashBytes(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

void WeightDigest::AddRows(const Weight& weight, const WeightPart& part, int first_row,
                           std::span<const std::byte> rows) {
  const uint64_t tensor_seed = HashBytes(part.name, HashBytes(NameOf(part.format)));
  const int piece_cols =
      weight.col_run == 0 ? weight.cols : std::lcm(weight.col_run, BlockOf(part.format).elements);
  const size_t piece_bytes = BytesOf(part.format, piece_cols);
  uint64_t sum = 0;
  for (uint64_t row = part.first_tensor_row + first_row; !rows.empty(); ++row) {
    for (int col = 0; col < weight.cols; col += piece_cols) {
      const uint64_t place = (row << 32U) + part.first_tensor_col + col;
      sum += XXH3_64bits_withSeed(rows.data(), piece_bytes, tensor_seed + (place * kSeedStep));
      rows = rows.subspan(piece_bytes);
    }
  }
  held += sum;
  if (!part.is_copy) share += sum;
}

absl::StatusOr<WeightDigest> ReadDigest(const ModelLayout& model,
                                        absl::FunctionRef<absl::Status()> check_stop) {
  ASSIGN_OR_RETURN(const std::vector<InputFile> files, InputFile::OpenAll(model.files));
  WeightDigest digest;
  std::vector<std::byte> buffer;
  for (const Weight& weight : model.weights) {
    for (const WeightPart& part : weight.parts) {
      const int64_t row_bytes = BytesOf(part.format, weight.cols);
      const auto batch_rows = static_cast<int>(CeilDiv(kMiB, row_bytes));
      for (int row = 0; row < part.rows; row += batch_rows) {
        RETURN_IF_ERROR(check_stop());
        buffer.resize(std::min(batch_rows, part.rows - row) * row_bytes);
        RETURN_IF_ERROR(ReadRows(files[part.file], part, row, weight.cols, buffer));
        digest.AddRows(weight, part, row, buffer);
      }
    }
  }
  return digest;
}

}  // namespace cistern
