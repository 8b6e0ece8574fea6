#include "worker/model/mlp_balance.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "common/model/part_reader.h"
#include "worker/model/convert.h"

namespace cistern {
namespace {

constexpr int kSampledRows = 64;

// A column less than 2^2 below the others may be so by chance. A factor over 2^3 costs too much in
// the column's few large weights, which crowd out their neighbours.
constexpr int kLeastShift = 2;
constexpr int kMostShift = 3;

// The sum of each column's binary exponents. Outliers hardly move that.
absl::StatusOr<std::vector<int>> SumExponents(std::span<const InputFile> files,
                                              const Weight& weight, int num_rows) {
  const WeightPart& part = weight.parts.front();
  std::vector<int> sums(weight.cols);
  std::vector<float> numbers(weight.cols);
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(numbers));
  for (int i = 0; i < num_rows; ++i) {
    RETURN_IF_ERROR(ReadRows(files, part, i * (part.rows / num_rows), weight.cols,
                             bytes.first(RowBytesAsRead(part, weight.cols))));
    ConvertInPlace(part.format, StorageFormat::kF32, bytes);
    for (int col = 0; col < weight.cols; ++col) {
      // A zero, as in a pruned model, counts as no smaller than f16's least number.
      sums[col] += std::max((std::bit_cast<int>(numbers[col]) >> 23) & 0xFF, 127 - 24);
    }
  }
  return sums;
}

}  // namespace

absl::StatusOr<std::vector<float>> ReadMlpFactors(std::span<const InputFile> files,
                                                  const ModelLayout& model, int layer,
                                                  Quantization quantization) {
  const MlpSpec& mlp = model.spec.layers[layer].feed_forward;
  const bool both_are_quantized =
      model.spec.hidden_size % kQuantRun == 0 && mlp.intermediate_size % kQuantRun == 0;
  if (quantization != Quantization::kInt4 || !both_are_quantized || !mlp.gated || mlp.bias) {
    return std::vector<float>();
  }
  const Weight& down = *std::ranges::find_if(model.weights, [layer](const Weight& weight) {
    return weight.role == WeightRole::kDown && weight.layer == layer;
  });
  const int num_rows = std::min(kSampledRows, down.rows);
  ASSIGN_OR_RETURN(const std::vector<int> sums, SumExponents(files, down, num_rows));
  const int64_t usual = std::accumulate(sums.begin(), sums.end(), int64_t{0}) / down.cols;
  std::vector<float> factors;
  factors.reserve(sums.size());
  for (const int sum : sums) {
    const int64_t shift = std::min<int64_t>((usual - sum) / num_rows, kMostShift);
    factors.push_back(shift < kLeastShift ? 1 : static_cast<float>(1 << shift));
  }
  return factors;
}

}  // namespace cistern
