// vLLM's scripts give --quantization the name of a quantised checkpoint's own method.
#pragma once

#include <filesystem>

#include "common/status.h"
#include "scheduler/plan/planner.h"

namespace cistern {

// The flags without such a name, which asks for nothing. Another method's name is refused, except
// for `fp8`, which is then a request to quantise. Needs none of the model's weights.
absl::StatusOr<SizingFlags> SettleNamedMethod(const std::filesystem::path& model,
                                              SizingFlags flags);

}  // namespace cistern
