#include "hwy/highway.h"

#include <numeric>
#include <span>
#include <vector>

#include "tests/kernels/host_tensor.h"

namespace hwy::N_IMITATED {

using cistern::DType;

FloatVector PromoteTo(ScalableTag<float> tag, const Vector<float16_t, 16>& v) {
  static const std::vector<float> by_bits = [] {
    std::vector<uint16_t> all(1U << 16U);
    std::iota(all.begin(), all.end(), 0);
    return cistern::Decode(std::as_bytes(std::span(all)), DType::kF16);
  }();
  return FromLanes(tag, [&](size_t i) { return by_bits[v.raw[i]]; });
}

Vector<float16_t, 16> DemoteTo(ScalableTag<float16_t> tag, FloatVector v) {
  float rounded[16];
  for (int i = 0; i < 16; ++i) rounded[i] = cistern::Round(v.raw[i], DType::kF16);
  return LoadU(tag,
               reinterpret_cast<const float16_t*>(cistern::Encode(rounded, DType::kF16).data()));
}

}  // namespace hwy::N_IMITATED
