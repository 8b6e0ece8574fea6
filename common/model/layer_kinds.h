// The choices within a layer, which a family makes and a back end carries out.
#pragma once

#include <cstdint>

namespace cistern {

enum class NormKind : uint8_t {
  kRms,    // x / sqrt(mean(x^2) + epsilon) * scale.
  kLayer,  // The same of x - mean(x), plus a shift.
};

// Each is x times a curve that rises from 0 to 1.
enum class Activation : uint8_t {
  kSilu,      // sigmoid(x).
  kGelu,      // The normal distribution function.
  kGeluTanh,  // Nearly that: sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
};

inline constexpr float kGeluLinear = 1.5957691216F;  // sqrt(8 / pi).
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

// The window of a layer that attends to every earlier token.
inline constexpr int kWholeContext = 1 << 30;

}  // namespace cistern
