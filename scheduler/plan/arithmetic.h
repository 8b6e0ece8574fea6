// What --dtype and --kv-cache-dtype mean on each device.
#pragma once

#include "common/capacity.h"
#include "common/model/checkpoint.h"
#include "common/status.h"
#include "scheduler/plan/planner.h"

namespace cistern {

// Refuses the flags that ask for f32, which only the CPU computes in. It needs no model.
absl::Status CheckGpuTakesTypes(const SizingFlags& flags);

// Refuses a --dtype in which this device cannot run this model.
absl::Status CheckDType(const ModelSpec& spec, const SizingFlags& flags, DeviceKind device);

CpuArithmetic CpuArithmeticFor(const ModelLayout& model, const SizingFlags& flags);

}  // namespace cistern
