#pragma once

#include <array>

#include "common/model/gguf/architectures.h"
#include "common/model/gguf/gguf_parts.h"
#include "common/model/model_spec.h"
#include "common/status.h"

namespace cistern {

// Tensors that hold settings and not weights: the factor that slows each pair of a RoPE.
inline constexpr const char* kGgufRopeFactors = "rope_freqs.weight";
inline constexpr const char* kGgufShortFactors = "rope_factors_short.weight";
inline constexpr const char* kGgufLongFactors = "rope_factors_long.weight";
inline constexpr std::array kGgufRopeTensors = {kGgufRopeFactors, kGgufShortFactors,
                                                kGgufLongFactors};

// From the metadata, and from which tensors there are. If only the headers were opened, the factors
// above are all taken to be 1, which changes no size.
absl::StatusOr<ModelSpec> ReadGgufSpec(const GgufParts& parts,
                                       const GgufArchitecture& architecture);

}  // namespace cistern
