// The one description of quantised weights in memory. Every file format is repacked into it without
// loss, so a kernel depends on a CodeType and never on a file format.
//
// A row of weights is cut into spans, and a span into groups. A weight's value, in f32, is
//
//   (scale * step) * (level(code) - zero_point) - (minimum * minimum_step)
//
// where a span shares the scale, the zero point and the minimum, and a group shares the two steps.
// A step that the format lacks is one, and a zero point or minimum that it lacks is zero.
#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>

#include "common/dtype.h"
#include "common/units.h"

namespace cistern {

// What the bits of one weight mean. A code is an unsigned number. Digests hash these values.
enum class CodeType : uint8_t {
  kInt4,  // An integer's level is its code minus CodeBias().
  kInt5,
  kInt6,
  kInt8,
  kTable4,  // The level is kTable4Levels[code].
  kFp8,     // The code is an E4M3 number. It has no steps and no offset.
};

// How a span's levels are moved away from zero.
enum class OffsetType : uint8_t { kNone, kMinimum, kZeroPoint };

// Columns come in runs of this many: a quantised row and a span are both whole runs.
inline constexpr int kQuantRun = 32;

struct QuantFormat {
  CodeType code = CodeType::kInt8;
  int span = kQuantRun;  // In columns. A row's last span may be shorter.

  // Of scales and minimums. A zero point is an unsigned byte, and a step is a signed one.
  DType scale_type = DType::kF16;
  bool has_steps = false;
  OffsetType offset = OffsetType::kNone;  // Only an integer code has one.

  friend bool operator==(const QuantFormat&, const QuantFormat&) = default;
};

// The levels of GGUF's IQ4 types, which are denser near zero.
inline constexpr std::array<int8_t, 16> kTable4Levels = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                         1,    13,   25,  38,  53,  69,  89,  113};

constexpr int BitsOf(CodeType code) {
  switch (code) {
    case CodeType::kInt4:
    case CodeType::kTable4:
      return 4;
    case CodeType::kInt5:
      return 5;
    case CodeType::kInt6:
      return 6;
    case CodeType::kInt8:
    case CodeType::kFp8:
      return 8;
  }
  std::abort();
}

// The columns in a group.
constexpr int GroupSizeOf(CodeType code) { return code == CodeType::kInt6 ? 16 : kQuantRun; }

// The integer code whose level is zero: the middle one, unless the format has an offset.
constexpr int CodeBias(const QuantFormat& format) {
  return format.offset == OffsetType::kNone ? 1 << (BitsOf(format.code) - 1) : 0;
}

// How many numbers of each kind one row has.
struct QuantCounts {
  int scales = 0;
  int minimums = 0;
  int zero_points = 0;
  int steps = 0;
  int minimum_steps = 0;
};

constexpr QuantCounts CountsOf(const QuantFormat& format, int cols) {
  const int spans = CeilDiv(cols, format.span);
  const int steps = format.has_steps ? cols / GroupSizeOf(format.code) : 0;
  const bool has_minimum = format.offset == OffsetType::kMinimum;
  return {.scales = spans,
          .minimums = has_minimum ? spans : 0,
          .zero_points = format.offset == OffsetType::kZeroPoint ? spans : 0,
          .steps = steps,
          .minimum_steps = has_minimum ? steps : 0};
}

// The size of a row in a back end's memory, with no bit to spare.
constexpr int64_t PackedRowBytes(const QuantFormat& format, int cols) {
  const QuantCounts counts = CountsOf(format, cols);
  return (int64_t{cols} * BitsOf(format.code) / 8) +
         (int64_t{counts.scales + counts.minimums} * BytesOf(format.scale_type)) +
         counts.zero_points + counts.steps + counts.minimum_steps;
}

// What --quantization asks for. It applies to the matrices that the checkpoint has in plain
// numbers.
enum class Quantization : uint8_t { kNone, kInt8, kInt4, kFp8 };

}  // namespace cistern
