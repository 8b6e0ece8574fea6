#pragma once

#include <cstdint>

#include "common/model/memory/device_needs.h"
#include "common/units.h"

namespace cistern {

// The largest base page that Linux is built with.
inline constexpr int64_t kHostPageBytes = 64 * kKiB;

const DeviceNeeds& CpuNeeds();

}  // namespace cistern
