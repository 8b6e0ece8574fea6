#include "scheduler/engine/request/request_memory.h"

#include <utility>

namespace cistern {

namespace {

int64_t TrimBytes(int64_t budget_bytes) { return budget_bytes / 16; }

}  // namespace

RequestMemory::RequestMemory(const ServingLimits& limits)
    : read_ahead_(limits.max_request_bytes / 8),
      bodies_(limits.body_memory_bytes() - read_ahead_.total_bytes(),
              {.small_bytes = kSmallBodyBytes,
               .small_reserve_bytes = (limits.max_request_bytes / 2) - read_ahead_.total_bytes(),
               .tiny_bytes = kFirstBodyBytes,
               .tiny_reserve_bytes = limits.max_request_bytes / 16,
               .trim_bytes = TrimBytes(limits.body_memory_bytes())}),
      results_(limits.request_memory_bytes,
               {.trim_bytes = TrimBytes(limits.request_memory_bytes)}) {}

int64_t RequestMemory::UntrimmedBytes(const ServingLimits& limits) {
  return TrimBytes(limits.body_memory_bytes() + limits.request_memory_bytes);
}

absl::StatusOr<Charge> RequestMemory::ChargeResults(int64_t bytes) {
  if (bytes > results_.total_bytes()) {
    return absl::OutOfRangeError(fmt::format(
        "the request's tokens and output could take {} bytes, and --request-memory is {}: "
        "stream it, or ask for fewer tokens, choices or logprobs",
        bytes, results_.total_bytes()));
  }
  if (std::optional<Charge> charge = results_.TryCharge(bytes)) return *std::move(charge);
  return Full();
}

absl::Status RequestMemory::Full() {
  return absl::ResourceExhaustedError(
      "the server's request memory is full: try again shortly, ask for fewer tokens with "
      "max_tokens, or start the server with a larger --request-memory");
}

}  // namespace cistern
