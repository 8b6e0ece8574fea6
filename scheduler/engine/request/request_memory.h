#pragma once

#include <cstdint>

#include "common/serving_limits.h"
#include "common/status.h"
#include "scheduler/engine/request/byte_budget.h"

namespace cistern {

// The memory that requests may hold, in budgets. A request waits, unread, for room for its body and
// is refused without room for its results, so none ever waits while it holds a charge, and no
// cycle of waiting can form. Thread-safe.
class RequestMemory {
 public:
  explicit RequestMemory(const ServingLimits& limits);

  // How much that requests have freed can still be resident, beyond total_bytes().
  static int64_t UntrimmedBytes(const ServingLimits& limits);

  // For a body, from before its first byte is read until it has been parsed and freed.
  ByteBudget& bodies() { return bodies_; }

  // For the start of a chunked body, which is read to learn whether the body is a small one.
  ByteBudget& read_ahead() { return read_ahead_; }

  // For whatever outlives the body: tokens, output, a reply that is being written. Fails with
  // RESOURCE_EXHAUSTED if there is no room now, or OUT_OF_RANGE if there never will be.
  absl::StatusOr<Charge> ChargeResults(int64_t bytes);
  const ByteBudget& results() const { return results_; }

  // The refusal for want of room in that budget.
  static absl::Status Full();

  int64_t total_bytes() const {
    return read_ahead_.total_bytes() + bodies_.total_bytes() + results_.total_bytes();
  }
  int64_t used_bytes() const {
    return read_ahead_.used_bytes() + bodies_.used_bytes() + results_.used_bytes();
  }

 private:
  ByteBudget read_ahead_;
  ByteBudget bodies_;
  ByteBudget results_;
};

}  // namespace cistern
