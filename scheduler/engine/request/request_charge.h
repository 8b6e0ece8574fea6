// Charging a request for its output as that grows.
//
// A request with no max_tokens may fill the context, but few do. So a request whose output could
// dwarf the rest of it is first charged for only a few tokens, and then for more as it needs them.
// If the memory is full at that point, the request is paused. It still finishes, because such
// requests share a reserve that can hold the longest output of any of them. The reserve is lent to
// one request at a time, which runs to its end and then returns it for the next.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <mutex>

#include "scheduler/engine/request/request_memory.h"

namespace cistern {

// The most memory that a request can hold.
struct RequestSize {
  int64_t fixed_bytes = 0;
  int64_t max_output_bytes = 0;
  int64_t bytes_per_token = 0;  // Output bytes, when every choice gains one token.
};

class OutputReserve;

// What one request has been charged. One thread at a time may use it.
class RequestCharge {
 public:
  // How many tokens each choice may generate, or kUnlimited once its max_tokens is covered.
  int token_allowance() const { return token_allowance_; }
  static constexpr int kUnlimited = std::numeric_limits<int>::max();

  // Raises the allowance if there is memory for that, and returns whether it did. It calls
  // `reallocate` while both the old and the new output buffers are charged for.
  bool TryGrow(absl::FunctionRef<void()> reallocate);

 private:
  friend class RequestCharger;
  RequestCharge(RequestMemory& memory, const RequestSize& size) : memory_(&memory), size_(size) {}

  RequestMemory* memory_;
  RequestSize size_;
  int token_allowance_ = kUnlimited;
  Charge fixed_;
  Charge output_;
  std::shared_ptr<OutputReserve> reserve_;  // Held while the allowance is limited.
  std::shared_ptr<void> loan_;              // Set while the reserve stands in for `output_`.
};

// Thread-safe. It must outlive the charges that it makes.
class RequestCharger {
 public:
  // `on_reserve_returned` is the cue to call TryGrow again. Any thread may call it; it must not
  // block.
  RequestCharger(RequestMemory& memory, std::function<void()> on_reserve_returned);

  // Fails as RequestMemory::ChargeResults does for the request at its largest.
  absl::StatusOr<RequestCharge> ChargeFor(const RequestSize& size);

 private:
  absl::StatusOr<std::shared_ptr<OutputReserve>> ShareReserve(int64_t bytes);

  RequestMemory& memory_;
  const std::function<void()> on_reserve_returned_;
  std::mutex mutex_;
  // The reserves by size, which is a power of two. Each is freed with the last request that shares
  // it.
  std::map<int64_t, std::weak_ptr<OutputReserve>> reserves_;
};

}  // namespace cistern
