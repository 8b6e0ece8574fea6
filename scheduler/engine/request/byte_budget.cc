#include "scheduler/engine/request/byte_budget.h"

#include <utility>

#include "common/check.h"
#include "common/os/allocator.h"

namespace cistern {
namespace {

constexpr int64_t kLargeRank = std::numeric_limits<int64_t>::max();

}  // namespace

Charge::Charge(Charge&& other) noexcept
    : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}

Charge& Charge::operator=(Charge&& other) noexcept {
  Charge old(std::move(other));
  std::swap(budget_, old.budget_);
  std::swap(bytes_, old.bytes_);
  return *this;
}

void Charge::ShrinkTo(int64_t bytes) {
  if (bytes < bytes_) budget_->Shrink(std::exchange(bytes_, bytes), bytes);
}

ChargeWaiter::ChargeWaiter(ChargeWaiter&& other) noexcept
    : budget_(std::exchange(other.budget_, nullptr)), ticket_(std::move(other.ticket_)) {}

ChargeWaiter& ChargeWaiter::operator=(ChargeWaiter&& other) noexcept {
  ChargeWaiter old(std::move(other));
  std::swap(budget_, old.budget_);
  std::swap(ticket_, old.ticket_);
  return *this;
}

ChargeWaiter::~ChargeWaiter() {
  if (budget_ != nullptr) budget_->Withdraw(ticket_);
}

std::optional<Charge> ByteBudget::TryCharge(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes > total_bytes_ - used_bytes_) return std::nullopt;
  Count(bytes, 1);
  return Charge(this, bytes);
}

ChargeWaiter ByteBudget::ChargeWhenFree(int64_t bytes, std::function<void(Charge)> on_charged) {
  CISTERN_CHECK(bytes <= total_bytes_);
  std::unique_lock lock(mutex_);
  const bool small = bytes <= options_.small_bytes;
  if (!MayTake(bytes) || (!small && FirstLarge() != waiting_.end())) {
    const Ticket ticket(small ? bytes : kLargeRank, ++last_serial_);
    waiting_.emplace(ticket, Waiting{bytes, std::move(on_charged)});
    return {this, ticket};
  }
  Count(bytes, 1);
  lock.unlock();
  on_charged(Charge(this, bytes));
  return {};
}

int64_t ByteBudget::used_bytes() const {
  const std::scoped_lock lock(mutex_);
  return used_bytes_;
}

bool ByteBudget::IsWanted(int64_t charged_bytes) const {
  const std::scoped_lock lock(mutex_);
  if (waiting_.empty()) return false;
  if (charged_bytes > options_.small_bytes || FirstLarge() != waiting_.begin()) return true;
  return LargeOnesMayTake(FirstLarge()->second.bytes);
}

ByteBudget::Queue::const_iterator ByteBudget::FirstLarge() const {
  return waiting_.lower_bound({kLargeRank, 0});
}

bool ByteBudget::LargeOnesMayTake(int64_t bytes) const {
  return used_bytes_ - small_used_bytes_ + bytes <= total_bytes_ - options_.small_reserve_bytes;
}

bool ByteBudget::MayTake(int64_t bytes) const {
  if (bytes > total_bytes_ - used_bytes_) return false;
  const int64_t shared_bytes = total_bytes_ - options_.tiny_reserve_bytes;
  if (bytes <= options_.tiny_bytes) {
    if (tiny_used_bytes_ + bytes <= options_.tiny_reserve_bytes) return true;
  } else if (used_bytes_ - tiny_used_bytes_ + bytes > shared_bytes) {
    return false;
  }
  if (bytes > options_.small_bytes) return LargeOnesMayTake(bytes);
  const auto large = FirstLarge();
  return large == waiting_.end() || small_used_bytes_ + bytes + large->second.bytes <= shared_bytes;
}

ByteBudget::Queue::const_iterator ByteBudget::NextToGrant() const {
  for (const auto candidate : {waiting_.begin(), FirstLarge()}) {
    if (candidate != waiting_.end() && MayTake(candidate->second.bytes)) return candidate;
  }
  return waiting_.end();
}

void ByteBudget::Count(int64_t bytes, int sign) {
  used_bytes_ += sign * bytes;
  if (bytes <= options_.small_bytes) small_used_bytes_ += sign * bytes;
  if (bytes <= options_.tiny_bytes) tiny_used_bytes_ += sign * bytes;
}

void ByteBudget::Shrink(int64_t from_bytes, int64_t to_bytes) {
  std::unique_lock lock(mutex_);
  // Only a charge that ends has used its memory. One that shrinks had taken more than it needed.
  if (to_bytes == 0) untrimmed_bytes_ += from_bytes;
  if (untrimmed_bytes_ >= options_.trim_bytes) {
    untrimmed_bytes_ = 0;
    lock.unlock();
    ReturnFreeHeap();
    lock.lock();
  }
  Count(from_bytes, -1);
  Count(to_bytes, 1);
  GrantWaiting(std::move(lock));
}

void ByteBudget::GrantWaiting(std::unique_lock<std::mutex> lock) {
  // A callback may drop its charge at once. One loop serves them all, so the stack stays flat.
  if (std::exchange(granting_, true)) return;
  for (auto chosen = NextToGrant(); chosen != waiting_.end(); chosen = NextToGrant()) {
    {
      const Waiting next = std::move(waiting_.extract(chosen).mapped());
      Count(next.bytes, 1);
      lock.unlock();
      next.on_charged(Charge(this, next.bytes));
    }
    lock.lock();
  }
  granting_ = false;
}

void ByteBudget::Withdraw(Ticket ticket) {
  Queue::node_type withdrawn;  // Its callback is destroyed outside the lock.
  std::unique_lock lock(mutex_);
  withdrawn = waiting_.extract(ticket);
  if (withdrawn) GrantWaiting(std::move(lock));  // Those behind it may need less.
}

}  // namespace cistern
