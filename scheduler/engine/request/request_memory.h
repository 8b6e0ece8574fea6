#pragma once

#include <cstdint>

#include "common/serving_limits.h"
#include "common/status.h"
#include "scheduler/engine/request/byte_budget.h"

namespace cistern {

// The memory that requests may hold, divided into budgets. A request waits, unread, until its body
// can be charged. If its results cannot be charged, it is refused rather than made to wait. So no
// request waits while it holds a charge, and requests cannot deadlock. Thread-safe.
class RequestMemory {
 public:
  explicit RequestMemory(const ServingLimits& limits);

  // How many bytes that requests have freed can still be resident, on top of total_bytes().
  static int64_t UntrimmedBytes(const ServingLimits& limits);

  // For a body, from before its first byte is read until it has been parsed and freed.
  ByteBudget& bodies() { return bodies_; }

  // For the start of a chunked body, which is read to learn whether the body is a small one.
  ByteBudget& read_ahead() { return read_ahead_; }

  // Charges for whatever outlives the body: tokens, output, a reply that is being written. Fails
  // with RESOURCE_EXHAUSTED if the bytes are not free now, or OUT_OF_RANGE if they never will be.
  absl::StatusOr<Charge> ChargeResults(int64_t bytes);
  const ByteBudget& results() const { return results_; }

  // The RESOURCE_EXHAUSTED error for a results budget that is full.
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
