#pragma once

#include <cstdint>

#include "common/units.h"

namespace cistern::jinja {

inline constexpr int64_t kMaxSourceBytes = 256 * kKiB;

// Parsing and rendering fit in a stack of this size, unless a sanitizer widens their frames.
inline constexpr int64_t kStackBytes = 256 * kKiB;

// What one render may use.
struct Limits {
  int64_t max_text_bytes = 0;  // The size of the output, and of any intermediate string.
  int64_t max_live_bytes = 0;  // Peak heap, including the output but not the variables.
  int64_t max_steps = 0;       // A step is one operation, or a few dozen bytes copied or searched.
};

}  // namespace cistern::jinja
