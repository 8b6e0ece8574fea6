#include "scheduler/engine/sleep_control.h"

#include <algorithm>
#include <utility>

namespace cistern {
namespace {

// Sleeps and Wakes each have this limit, so waiting Sleeps cannot keep out the Wake that would
// cancel them.
constexpr int kMaxQueuedCalls = 64;

}  // namespace

SleepControl::SleepControl(AdmissionGate& gate, DeviceKind device,
                           ReadHeadroomBytes read_headroom_bytes)
    : gate_(gate), device_(device), read_headroom_bytes_(std::move(read_headroom_bytes)) {}

void SleepControl::Queue(Call call) {
  if (gate_.mode() == ServerState::kStarting || gate_.closed()) {
    call.reply(gate_.Refusal());
  } else if (CountCalls(call.target) >= kMaxQueuedCalls) {
    call.reply(absl::ResourceExhaustedError("too many calls to sleep and wake are waiting"));
  } else {
    calls_.push_back(std::move(call));
  }
}

std::optional<SleepControl::Order> SleepControl::NextOrder(bool drained) {
  if (has_ordered_) return std::nullopt;
  AnswerThoseThatNeedNoWorker();
  std::optional<Order> order;
  if (gate_.mode() == ServerState::kDraining) {
    if (drained && gate_.num_queued() == 0) order = Order::kSleep;
  } else if (gate_.mode() == ServerState::kAsleep) {
    if (!calls_.empty()) {
      order = Order::kWake;
    } else if (!workers_asleep_) {
      order = Order::kSleep;
    }
  }
  has_ordered_ = order.has_value();
  return order;
}

void SleepControl::OnOrderDone(Order order, const absl::StatusOr<int64_t>& bytes) {
  has_ordered_ = false;
  workers_asleep_ = order == Order::kSleep && bytes.ok();
  if (order == Order::kWake) {
    if (bytes.ok()) gate_.SetMode(ServerState::kServing);
    Answer(bytes);
  } else if (gate_.mode() == ServerState::kDraining) {
    gate_.SetMode(bytes.ok() ? ServerState::kAsleep : ServerState::kServing);
    slept_bytes_ = bytes.value_or(0);
    Answer(bytes);
  }
}

void SleepControl::OnWorkersLost() { has_ordered_ = workers_asleep_ = false; }

bool SleepControl::MayRestartWorkers() {
  AnswerThoseThatNeedNoWorker();
  if (gate_.mode() != ServerState::kAsleep || !calls_.empty()) return true;
  return device_ == DeviceKind::kCpu && CheckMemoryToWake().ok();
}

void SleepControl::FailAll(const absl::Status& reason) {
  while (!calls_.empty()) Answer(reason);
}

int SleepControl::CountCalls(ServerState target) const {
  return static_cast<int>(std::ranges::count(calls_, target, &Call::target));
}

void SleepControl::DropAbandonedSleeps() {
  std::erase_if(calls_, [](const Call& call) {
    const bool abandoned = call.target == ServerState::kAsleep && call.caller.expired();
    if (abandoned) call.reply(absl::CancelledError("the caller has left"));
    return abandoned;
  });
}

// Afterwards the first call in the queue, if any, needs the workers. It is a Sleep, for which the
// gate has been shut, or a Wake for which there is enough memory.
void SleepControl::AnswerThoseThatNeedNoWorker() {
  DropAbandonedSleeps();
  while (true) {
    const bool sleep_is_next = !calls_.empty() && calls_.front().target == ServerState::kAsleep;
    if (!sleep_is_next && gate_.mode() == ServerState::kDraining) {
      gate_.SetMode(ServerState::kServing);  // The Sleep that shut the gate has been cancelled.
    }
    if (calls_.empty()) return;

    if (calls_.front().target == gate_.mode()) {
      Answer(0);
    } else if (sleep_is_next && CountCalls(ServerState::kServing) > 0) {
      Answer(absl::AbortedError("the sleep was called off by a call to wake up"));
    } else if (sleep_is_next) {
      gate_.SetMode(ServerState::kDraining);
      return;
    } else if (const absl::Status room = CheckMemoryToWake(); !room.ok()) {
      Answer(room);
    } else {
      return;
    }
  }
}

void SleepControl::Answer(const absl::StatusOr<int64_t>& bytes) {
  calls_.front().reply(bytes);
  calls_.pop_front();
}

absl::Status SleepControl::CheckMemoryToWake() const {
  if (device_ != DeviceKind::kCpu) return absl::OkStatus();
  const int64_t headroom_bytes = read_headroom_bytes_().value_or(slept_bytes_);
  if (headroom_bytes >= slept_bytes_) return absl::OkStatus();
  return absl::ResourceExhaustedError(fmt::format(
      "waking takes {} bytes, and the system has {} left", slept_bytes_, headroom_bytes));
}

}  // namespace cistern
