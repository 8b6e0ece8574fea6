#pragma once

#include <grpcpp/support/sync_stream.h>

#include "cistern/worker/v1/worker.grpc.pb.h"
#include "common/status.h"
#include "worker/runtime/worker.h"

namespace cistern {

using StepStream = grpc::ServerReaderWriter<worker::v1::StepResponse, worker::v1::StepRequest>;

// Runs a stream's steps on this thread until it ends, and returns the failure of any. Two other
// threads read and write it, so that one step follows another with no system call to wait for.
absl::Status RunSteps(Worker& worker, StepStream& stream);

}  // namespace cistern
