#pragma once

#include "kernels/cpu/float_tensor.h"
#include "kernels/cpu/workspace.h"
#include "kernels/views.h"

namespace cistern::cpu {

// As in Backend.
void Attention(Workspace& workspace, Batch batch, FloatTensor qkv, const KvLayer& kv,
               const AttentionRules& rules, FloatTensor out);

}  // namespace cistern::cpu
