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

// What gRPC and HTTP translate onto. All of it outlives both servers. A request takes this path:
//
//   memory.bodies()   wait for room, then read the body
//   intake.Post       parse it into a RequestDraft, validator.Validate, engine.Submit, free the
//   body Generation        read the output and write it, a bounded piece at a time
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
