#pragma once

#include "scheduler/engine/services.h"

namespace cistern {

// Whether others need the memory that a slow reader's request holds: either request memory is
// nearly full, or a sleep is waiting for every request to end.
inline bool OthersNeedMemory(const Services& services, bool shutting_down) {
  const ByteBudget& results = services.memory.results();
  const bool sleep_waits = !shutting_down && services.engine.state() == ServerState::kDraining;
  return results.used_bytes() > results.total_bytes() / 4 * 3 || sleep_waits;
}

}  // namespace cistern
