#pragma once

#include <grpcpp/support/status.h>

#include "common/status.h"

namespace cistern::grpc_api {

// How a call ends. An error also has a google.rpc.Status, which gRPC sends as a trailer. A long
// message is cut, so that the trailers stay under the 8 KiB that clients accept by default.
grpc::Status WithDetails(const absl::Status& status);

}  // namespace cistern::grpc_api
