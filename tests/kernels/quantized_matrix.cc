#include "tests/kernels/quantized_matrix.h"

#include <cmath>

#include "common/quant_row.h"

namespace cistern {
namespace {

double TrueLevel(int code, const QuantFormat& format) {
  if (format.code == CodeType::kTable4) return kTable4Levels[code];
  if (format.code != CodeType::kFp8) {
    return format.offset == OffsetType::kNone ? code - (1 << BitsOf(format.code)) / 2 : code;
  }
  const int exponent = code / 8 % 16;
  const double fraction = (code % 8) / 8.0;
  const double size = exponent == 0 ? fraction / 64 : (1 + fraction) * std::pow(2, exponent - 7);
  return code < 128 ? size : -size;
}

void FillAtRandom(const QuantRow<std::byte>& row, const QuantFormat& format, std::mt19937& random) {
  const int num_codes = 1 << BitsOf(format.code);
  const double step = format.has_steps ? 128 : 1;
  const double level = format.code == CodeType::kTable4 ? 256 : num_codes;
  std::normal_distribution<double> normal;
  for (float& scale : row.scales) scale = Round(normal(random) / level / step, format.scale_type);
  for (float& minimum : row.minimums) minimum = Round(normal(random) / step, format.scale_type);
  for (uint8_t& zero_point : row.zero_points) zero_point = random() % num_codes;
  for (int8_t& number : row.steps) number = static_cast<int8_t>(random());
  for (int8_t& number : row.minimum_steps) number = static_cast<int8_t>(random());
  for (uint8_t& code : row.codes) {
    code = random() % num_codes;
    if (format.code == CodeType::kFp8 && code % 128 == 127) --code;  // Not a NaN.
  }
}

}  // namespace

std::vector<NamedFormat> TestQuantFormats() {
  using enum CodeType;
  using enum OffsetType;
  return {{"Q4_0", {.code = kInt4}},
          {"Q4_K", {.code = kInt4, .span = 256, .has_steps = true, .offset = kMinimum}},
          {"AWQ", {.code = kInt4, .span = 128, .offset = kZeroPoint}},
          {"W4A16", {.code = kInt4, .span = 96, .scale_type = DType::kBf16}},
          {"IQ4_XS", {.code = kTable4, .span = 256, .has_steps = true}},
          {"Q5_0", {.code = kInt5}},
          {"Q5_1", {.code = kInt5, .offset = kMinimum}},
          {"Q6_K", {.code = kInt6, .span = 256, .has_steps = true}},
          {"Six bits with a minimum", {.code = kInt6, .span = 64, .offset = kMinimum}},
          {"Q8_0", {.code = kInt8}},
          {"GPTQ of 8 bits", {.code = kInt8, .span = 64, .offset = kZeroPoint}},
          {"W8A8", {.code = kInt8, .span = 1 << 20, .scale_type = DType::kF32}},
          {"FP8 by block", {.code = kFp8, .span = 128, .scale_type = DType::kF32}},
          {"FP8 by channel", {.code = kFp8, .span = 1 << 20, .scale_type = DType::kBf16}}};
}

HostQuantMatrix::HostQuantMatrix(int rows, int cols, const QuantFormat& quant, std::mt19937& random)
    : format(quant), values{.rows = rows, .cols = cols} {
  format.span = std::min(format.span, cols);
  unpacked.resize(rows * UnpackedRowBytes(format, cols));
  for (int i = 0; i < rows; ++i) {
    const QuantRow<std::byte> row(unpacked, format, cols, i);
    FillAtRandom(row, format, random);
    const auto at = [](auto numbers, int index, double otherwise) {
      return numbers.empty() ? otherwise : numbers[index];
    };
    for (int col = 0; col < cols; ++col) {
      const int span = col / format.span;
      const int group = col / GroupSizeOf(format.code);
      const double level = TrueLevel(row.codes[col], format) - at(row.zero_points, span, 0);
      const double minimum = at(row.minimums, span, 0) * at(row.minimum_steps, group, 1);
      values.values.push_back(
          static_cast<float>((row.scales[span] * at(row.steps, group, 1) * level) - minimum));
    }
  }
}

}  // namespace cistern
