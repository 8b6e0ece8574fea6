// Reads the settings of each `quant_method`.
#pragma once

#include <string_view>

#include "common/model/config_reader.h"
#include "common/model/quantized/quant_config.h"

namespace cistern {

// Fills `quant`, or refuses through the reader. `assumed_method` stands in for a `quant_method`
// that is absent, and may be empty.
void ReadQuantMethod(const ConfigReader& settings, std::string_view assumed_method,
                     DType model_type, QuantConfig& quant);

}  // namespace cistern
