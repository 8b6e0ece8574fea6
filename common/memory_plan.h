#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/capacity.h"
#include "common/serving_limits.h"

namespace cistern {

struct MemoryPart {
  std::string_view name;
  int64_t bytes = 0;
  std::string_view holds;  // A description, for the printed plan.
};

// What is planned in one memory: the host's, or a GPU's.
struct MemoryAccount {
  std::vector<MemoryPart> parts;
  std::optional<int64_t> budget_bytes;  // What the parts had to fit in, if anything.

  int64_t total_bytes() const {
    int64_t total = 0;
    for (const MemoryPart& part : parts) total += part.bytes;
    return total;
  }
};

// Every byte that the scheduler and its workers may have resident, and the limits that keep it so.
struct MemoryPlan {
  Capacity capacity;
  ServingLimits limits;
  MemoryAccount host;
  std::vector<MemoryAccount> devices;       // By rank. Empty on the CPU.
  std::vector<MemoryAccount> remote_hosts;  // By rank, if the workers run on other hosts.
  std::vector<std::string> notices;         // Each names a default that had to be lowered.

  int64_t num_kv_cache_tokens() const { return int64_t{capacity.num_blocks} * kBlockSize; }
};

}  // namespace cistern
