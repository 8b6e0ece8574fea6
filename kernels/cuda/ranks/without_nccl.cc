// Built in place of nccl_communicator.cc where NCCL's header is missing.
#include "kernels/cuda/ranks/nccl_communicator.h"

namespace cistern::cuda {

// NOLINTNEXTLINE(performance-unnecessary-value-param): as declared.
absl::StatusOr<std::unique_ptr<StreamCommunicator>> MakeNcclCommunicator(NcclSetup /*setup*/) {
  return absl::FailedPreconditionError(
      "more than one GPU needs NCCL, and this build had no nccl.h: install libnccl-dev and build "
      "again");
}

}  // namespace cistern::cuda
