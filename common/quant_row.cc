#include "common/quant_row.h"

#include <cmath>
#include <limits>

namespace cistern {
namespace {

float LevelOf(uint8_t code, int zero_point, const QuantFormat& format) {
  switch (format.code) {
    case CodeType::kInt4:
    case CodeType::kInt5:
    case CodeType::kInt6:
    case CodeType::kInt8:
      return static_cast<float>(code - CodeBias(format) - zero_point);
    case CodeType::kTable4:
      return kTable4Levels[code];
    case CodeType::kFp8:
      return Fp8Value(code);
  }
  std::abort();
}

}  // namespace

float Fp8Value(uint8_t code) {
  if ((code & 0x7FU) == 0x7FU) return std::numeric_limits<float>::quiet_NaN();
  const int exponent = (code >> 3) & 15;
  const auto mantissa = static_cast<float>(code & 7);
  const float magnitude =
      exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
  return (code & 0x80U) != 0 ? -magnitude : magnitude;
}

void Dequantize(std::span<const std::byte> rows, const QuantFormat& format, std::span<float> out) {
  const auto cols = static_cast<int>(out.size());
  const QuantRow row(rows, format, cols);
  const int group_size = GroupSizeOf(format.code);
  for (int group = 0; group < cols / group_size; ++group) {
    const int span = group * group_size / format.span;
    const auto times_step = [group](float number, std::span<const int8_t> steps) {
      return steps.empty() ? number : number * static_cast<float>(steps[group]);
    };
    const float scale = times_step(row.scales[span], row.steps);
    const float minimum =
        row.minimums.empty() ? 0 : times_step(row.minimums[span], row.minimum_steps);
    const int zero_point = row.zero_points.empty() ? 0 : row.zero_points[span];
    for (int col = group * group_size; col < (group + 1) * group_size; ++col) {
      out[col] = (scale * LevelOf(row.codes[col], zero_point, format)) - minimum;
    }
  }
}

}  // namespace cistern
