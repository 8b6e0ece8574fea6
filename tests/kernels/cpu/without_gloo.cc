// The op suite has one rank, so its extra builds of the back end do without Gloo.
#include "common/check.h"
#include "kernels/cpu/gloo_communicator.h"

namespace cistern::cpu {

std::unique_ptr<Communicator> MakeGlooCommunicator(int /*rank*/, int num_ranks) {
  CISTERN_CHECK(num_ranks == 1);
  return nullptr;
}

}  // namespace cistern::cpu
