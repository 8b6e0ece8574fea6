#pragma once

#include "common/capacity.h"
#include "common/serving_limits.h"
#include "scheduler/engine/engine.h"
#include "scheduler/engine/intake.h"
#include "scheduler/engine/model_identity.h"
#include "scheduler/engine/request/request_memory.h"
#include "scheduler/engine/request/validator.h"
#include "scheduler/engine/served_model.h"
#include "scheduler/engine/telemetry/metrics.h"

namespace cistern {

// The parts of the server that gRPC, HTTP and batch jobs use. All of them outlive those users. A
// request takes this path:
//
//   memory.bodies()   wait until its body can be charged, then read the body
//   intake.Post       parse the body into a RequestDraft, free the body, and call Submit
//   Generation        read the output and write it, a bounded piece at a time
struct Services {
  const ServedModel& model;
  const Capacity& capacity;
  const ServingLimits& limits;
  const Validator& validator;
  RequestMemory& memory;
  Intake& intake;
  Engine& engine;
  Metrics& metrics;
  const ModelIdentity& identity;
};

}  // namespace cistern
