// Translates between the worker protocol's messages and the structs that the rest of Cistern uses.
// Decoding checks only that parallel lists agree: whoever acts on the values checks their ranges.
#pragma once

#include <cstdint>

#include "cistern/worker/v1/worker.pb.h"
#include "common/capacity.h"
#include "common/model/weight_digest.h"
#include "common/status.h"
#include "common/step.h"

namespace cistern {

// Raise this with every change to worker.proto or to the meaning of its fields.
inline constexpr uint32_t kWorkerProtocolVersion = 10;

// Each overwrites its second argument, and reuses that one's memory where it can.

void ToProto(const Capacity& capacity, worker::v1::Capacity& message);
absl::Status FromProto(const worker::v1::Capacity& message, Capacity& capacity);

void ToProto(const StepPlan& plan, worker::v1::StepRequest& message);
absl::Status FromProto(const worker::v1::StepRequest& message, StepPlan& plan);

// Masks that share a pointer travel once, and share one again when they are decoded.
void ToProto(const StepMasks& masks, worker::v1::StepMasks& message);
absl::Status FromProto(const worker::v1::StepMasks& message, StepMasks& masks);

void ToProto(const StepResult& result, worker::v1::StepResponse& message);
absl::Status FromProto(const worker::v1::StepResponse& message, StepResult& result);

void ToProto(const Release& release, worker::v1::FinishAndReleaseRequest& message);
void FromProto(const worker::v1::FinishAndReleaseRequest& message, Release& release);

void ToProto(const WorkerState& state, worker::v1::GetStateResponse& message);
void FromProto(const worker::v1::GetStateResponse& message, WorkerState& state);

void ToProto(const WeightDigest& digest, worker::v1::WeightDigest& message);
void FromProto(const worker::v1::WeightDigest& message, WeightDigest& digest);

}  // namespace cistern
