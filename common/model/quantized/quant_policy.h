// Which format --quantization gives each matrix. It goes by shapes alone, so the memory plan knows
// every size before any weight has been read.
#pragma once

#include <optional>

#include "common/model/model_spec.h"
#include "common/model/weight_table.h"
#include "common/quant_format.h"

namespace cistern {

// Whether --quantization is meant for this weight. Vectors and the table of positions are too small
// to be worth it.
bool IsWorthQuantizing(const Weight& weight);

// The format for a plain part of a weight, or nothing if it stays plain, as it does if its columns
// are not whole runs. `spec` and `weight` are one rank's shard.
std::optional<QuantFormat> QuantFormatFor(const ModelSpec& spec, const Weight& weight,
                                          const WeightPart& part, Quantization quantization);

// The value of --quantization.
const char* NameOf(Quantization quantization);

}  // namespace cistern
