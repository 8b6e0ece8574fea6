// What the files that define libcudart's functions share.

#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "absl/functional/function_ref.h"
#include "tests/gpusim/runtime/device.h"

static_assert(CUDART_VERSION / 1000 == 13, "The launch protocol and fat binary are CUDA 13's");

namespace cistern::gpusim {

// Like Call, but also records an error for cudaGetLastError.
cudaError_t RuntimeCall(std::string_view function, absl::FunctionRef<void(Device&)> body);

const char* ErrorName(cudaError_t error);
const char* ErrorText(cudaError_t error);

}  // namespace cistern::gpusim
