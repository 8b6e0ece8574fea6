#include "common/model/memory/device_needs.h"

#include <cstdlib>

#include "common/model/memory/cpu_needs.h"
#include "common/model/memory/cuda_needs.h"

namespace cistern {

const DeviceNeeds& NeedsOf(DeviceKind device) {
  switch (device) {
    case DeviceKind::kCpu:
      return CpuNeeds();
    case DeviceKind::kCuda:
      return CudaNeeds();
  }
  std::abort();
}

}  // namespace cistern
