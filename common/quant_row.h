// A quantised row on its way from a file or the quantiser to a back end. It is unpacked, with a
// byte for each code and a float for each scale, so that neither side knows the other's bit order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "common/quant_format.h"

namespace cistern {

// Unpacked rows follow one another at this stride, from an address that suits a float.
constexpr int64_t UnpackedRowBytes(const QuantFormat& format, int cols) {
  const QuantCounts counts = CountsOf(format, cols);
  return (int64_t{counts.scales + counts.minimums} * int64_t{sizeof(float)}) + cols +
         RoundUp<int64_t>(counts.zero_points + counts.steps + counts.minimum_steps, sizeof(float));
}

// A view of one unpacked row. What the format lacks is empty. Scales and minimums are exact in the
// format's scale_type.
template <typename Byte>
struct QuantRow {
  template <typename T>
  using Span = std::span<std::conditional_t<std::is_const_v<Byte>, const T, T>>;

  QuantRow(std::span<Byte> rows, const QuantFormat& format, int cols, int row = 0) {
    const QuantCounts counts = CountsOf(format, cols);
    Byte* next = rows.data() + (row * UnpackedRowBytes(format, cols));
    const auto take = [&next]<typename T>(std::span<T>& list, int count) {
      list = {reinterpret_cast<T*>(next), static_cast<size_t>(count)};
      next += list.size_bytes();
    };
    take(scales, counts.scales);
    take(minimums, counts.minimums);
    take(codes, cols);
    take(zero_points, counts.zero_points);
    take(steps, counts.steps);
    take(minimum_steps, counts.minimum_steps);
  }

  Span<float> scales;
  Span<float> minimums;
  Span<uint8_t> codes;
  Span<uint8_t> zero_points;
  Span<int8_t> steps;
  Span<int8_t> minimum_steps;
};

// The value of an E4M3 number. Its two NaNs are 0x7F and 0xFF, and it has no infinity.
float Fp8Value(uint8_t code);

// The values of the first row, which has as many columns as `out`.
void Dequantize(std::span<const std::byte> rows, const QuantFormat& format, std::span<float> out);

}  // namespace cistern
