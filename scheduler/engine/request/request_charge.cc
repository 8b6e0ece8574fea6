#include "scheduler/engine/request/request_charge.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <utility>

namespace cistern {

class OutputReserve : public std::enable_shared_from_this<OutputReserve> {
 public:
  OutputReserve(Charge charge, std::function<void()> on_returned)
      : charge_(std::move(charge)), on_returned_(std::move(on_returned)) {}

  // Null if it is lent already. Dropping the result gives it back.
  std::shared_ptr<void> Lend() {
    if (lent_.exchange(true)) return nullptr;
    return {this, [self = shared_from_this()](void*) {
              self->lent_ = false;
              self->on_returned_();
            }};
  }

 private:
  Charge charge_;
  std::function<void()> on_returned_;
  std::atomic<bool> lent_ = false;
};

namespace {

constexpr int kFirstTokenAllowance = 64;

}  // namespace

bool RequestCharge::TryGrow(absl::FunctionRef<void()> reallocate) {
  if (token_allowance_ == kUnlimited) return true;
  const int64_t bytes =
      std::min(2 * size_.bytes_per_token * token_allowance_, size_.max_output_bytes);
  Charge larger;
  if (absl::StatusOr<Charge> charge = memory_->ChargeResults(bytes); charge.ok()) {
    larger = *std::move(charge);
  } else {
    loan_ = reserve_->Lend();
    if (loan_ == nullptr) return false;
  }
  const bool covers_all = loan_ != nullptr || bytes == size_.max_output_bytes;
  token_allowance_ = covers_all ? kUnlimited : 2 * token_allowance_;
  reallocate();
  output_ = std::move(larger);
  if (covers_all) reserve_.reset();
  return true;
}

RequestCharger::RequestCharger(RequestMemory& memory, std::function<void()> on_reserve_returned)
    : memory_(memory), on_reserve_returned_(std::move(on_reserve_returned)) {}

absl::StatusOr<RequestCharge> RequestCharger::ChargeFor(const RequestSize& size) {
  const int64_t quarter_bytes = memory_.results().total_bytes() / 4;
  const int64_t first_bytes = kFirstTokenAllowance * size.bytes_per_token;
  const auto reserve_bytes = static_cast<int64_t>(std::bit_ceil<uint64_t>(size.max_output_bytes));
  const bool saves_much = size.max_output_bytes >= std::max(size.fixed_bytes, 2 * first_bytes);

  RequestCharge charge(memory_, size);
  if (!saves_much || reserve_bytes > quarter_bytes) {
    ASSIGN_OR_RETURN(charge.fixed_,
                     memory_.ChargeResults(size.fixed_bytes + size.max_output_bytes));
    return charge;
  }
  // The last quarter is left for output to grow into. If a long queue could take it, the requests
  // at its head would run one at a time, on the reserve.
  if (memory_.results().used_bytes() + size.fixed_bytes + first_bytes > 3 * quarter_bytes) {
    return RequestMemory::Full();
  }
  ASSIGN_OR_RETURN(charge.reserve_, ShareReserve(reserve_bytes));
  ASSIGN_OR_RETURN(charge.fixed_, memory_.ChargeResults(size.fixed_bytes));
  ASSIGN_OR_RETURN(charge.output_, memory_.ChargeResults(first_bytes));
  charge.token_allowance_ = kFirstTokenAllowance;
  return charge;
}

absl::StatusOr<std::shared_ptr<OutputReserve>> RequestCharger::ShareReserve(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<OutputReserve> reserve = reserves_[bytes].lock();
  if (reserve == nullptr) {
    ASSIGN_OR_RETURN(Charge charge, memory_.ChargeResults(bytes));
    reserve = std::make_shared<OutputReserve>(std::move(charge), on_reserve_returned_);
    reserves_[bytes] = reserve;
  }
  return reserve;
}

}  // namespace cistern
