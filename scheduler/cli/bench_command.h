#pragma once

#include <cstdint>
#include <optional>

#include "common/status.h"
#include "scheduler/bench/load.h"
#include "scheduler/bench/workload.h"

namespace cistern {

struct BenchFlags {
  BenchTarget target;
  WorkloadOptions workload;  // An empty `model` is asked of the server.
  std::optional<uint64_t> seed;
  int num_requests = 64;
  std::optional<int> max_concurrency;
  int num_warmups = 1;
  bool json = false;
};

// `cistern bench`. Prints the report, and then fails if any request did.
absl::Status RunBench(const BenchFlags& flags);

}  // namespace cistern
