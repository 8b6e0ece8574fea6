#pragma once

#include <span>

#include "kernels/cpu/exchange.h"
#include "kernels/cpu/float_tensor.h"
#include "kernels/cpu/workspace.h"
#include "kernels/views.h"

namespace cistern::cpu {

// As in Backend. `masks` is the step's, and may be null.
void Sample(Workspace& workspace, Exchange& exchange, FloatTensor x, const Matrix& head,
            std::span<const SampleRow> rows, const RowMasks* masks,
            std::span<const TokenId> pool_tokens, std::span<float> tile,
            std::span<RowLogprobs> out);

}  // namespace cistern::cpu
