#include "worker/runtime/mask_inbox.h"

#include <utility>

namespace cistern {

void MaskInbox::Open(Epoch epoch) {
  const std::scoped_lock lock(mutex_);
  epoch_ = epoch;
  closed_ = absl::OkStatus();
  masks_.reset();
}

void MaskInbox::Close(Epoch epoch, const absl::Status& cause) {
  const std::scoped_lock lock(mutex_);
  if (epoch == epoch_) closed_.Update(cause);
  changed_.notify_all();
}

absl::Status MaskInbox::Put(StepMasks masks) {
  std::unique_lock lock(mutex_);
  if (masks.epoch != epoch_) {
    return absl::FailedPreconditionError(
        fmt::format("the masks are for epoch {}, not {}", masks.epoch.value(), epoch_.value()));
  }
  RETURN_IF_ERROR(closed_);
  if (masks_) {
    return Invalid("the masks of step {} came before step {} had used its own", masks.step.value(),
                   masks_->step.value());
  }
  masks_ = std::move(masks);
  lock.unlock();
  changed_.notify_one();
  return absl::OkStatus();
}

absl::StatusOr<StepMasks> MaskInbox::Take() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return masks_ || !closed_.ok(); });
  if (!masks_) return closed_;
  return *std::exchange(masks_, std::nullopt);
}

}  // namespace cistern
