// Finds the tensors of one quantised module, and checks them against its scheme.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "common/model/quantized/pack_scheme.h"
#include "common/model/tensor_matcher.h"

namespace cistern {

// Whether the checkpoint has the module's matrix in some other form than plain numbers.
bool IsPackedModule(const TensorMatcher& matcher, const std::string& module);

// Takes the module's tensors from `matcher`. Reads only the order of its columns, and zero points
// that must be zero. `files` are the catalog's.
absl::StatusOr<std::shared_ptr<const QuantizedTensor>> ClaimPackedModule(
    TensorMatcher& matcher, std::span<const InputFile> files, const std::string& module,
    const PackScheme& scheme, int rows, int cols);

// Takes the tensor if the checkpoint has it. Fails, ending with `reason`, unless it is all zeros.
absl::Status SkipZeros(TensorMatcher& matcher, std::span<const InputFile> files,
                       const std::string& name, std::string_view reason);

}  // namespace cistern
