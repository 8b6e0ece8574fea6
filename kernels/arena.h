#pragma once

#include <cstddef>
#include <span>

#include "common/status.h"

namespace cistern {

// One range of a device's memory, allocated whole at start-up so that no step can run out. Its
// first part is permanent and starts as zeros. The rest is releasable and starts uninitialised. Its
// addresses never change. Not thread-safe.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  virtual ~Arena() = default;

  virtual std::span<std::byte> bytes() const = 0;

  // Returns the releasable part to the system. Touching it is then a fault.
  virtual absl::Status Release() = 0;

  // Allocates the releasable part again. On failure, all of it stays released.
  virtual absl::Status Reclaim() = 0;
};

}  // namespace cistern
