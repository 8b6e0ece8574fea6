#include "worker/runtime/worker.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

namespace cistern {
namespace {

// A release is parked while it waits for its step. Each one names a held sequence unless it is a
// repeat, so a correct scheduler never reaches this limit.
constexpr size_t kMaxParkedReleasesPerSlot = 16;

template <typename... Args>
absl::Status NotNow(fmt::format_string<Args...> format, Args&&... args) {
  return absl::FailedPreconditionError(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace

Worker::~Worker() { EndEpoch(epoch_); }

absl::StatusOr<std::string> Worker::Initialize(Epoch epoch, const std::filesystem::path& model_dir,
                                               const Capacity& capacity,
                                               const Membership& membership) {
  if (epoch > Epoch()) InterruptUpTo(Epoch(epoch.value() - 1));
  const std::scoped_lock compute_lock(compute_mutex_);
  if (epoch <= epoch_) return NotNow("epoch {} is not after {}", epoch.value(), epoch_.value());
  std::unique_ptr<LoadedModel> loaded;
  if (model_ == nullptr) {
    ASSIGN_OR_RETURN(loaded, LoadModel(model_dir, capacity, membership.rank, device_));
  } else if (model_dir != model_->dir || capacity != model_->capacity ||
             membership.rank != model_->rank) {
    return NotNow("the worker holds {} with its own capacity and rank; restart it to change any",
                  model_->dir.string());
  }
  DropEverything();
  {
    const std::scoped_lock accounting_lock(accounting_mutex_);
    if (loaded != nullptr) model_ = std::move(loaded);
    epoch_ = epoch;
    last_step_ = StepId();
    masks_.Open(epoch);
  }
  if (asleep_) RETURN_IF_ERROR(model_->arena->Reclaim());
  asleep_ = false;

  Communicator* communicator = model_->backend->communicator();
  absl::StatusOr<std::string> offer =
      communicator == nullptr ? "" : communicator->Offer(membership);
  has_offered_ = offer.ok();
  return offer;
}

absl::StatusOr<BackendReport> Worker::Connect(Epoch epoch, std::span<const std::string> offers) {
  const std::scoped_lock compute_lock(compute_mutex_);
  RETURN_IF_ERROR(CheckEpoch(epoch));
  if (std::ssize(offers) != model_->capacity.num_ranks) {
    return Invalid("{} offers for {} ranks", offers.size(), model_->capacity.num_ranks);
  }
  if (!std::exchange(has_offered_, false) || asleep_) {
    return NotNow("epoch {} cannot be started now", epoch.value());
  }
  if (Communicator* communicator = model_->backend->communicator()) {
    RETURN_IF_ERROR(communicator->Connect(offers));
  }
  RETURN_IF_ERROR(model_->runner.WarmUp());

  const std::scoped_lock accounting_lock(accounting_mutex_);
  epoch_is_live_ = true;
  return model_->backend->Describe();
}

absl::Status Worker::Step(const StepPlan& plan, absl::FunctionRef<void(const StepResult&)> reply) {
  const std::scoped_lock compute_lock(compute_mutex_);
  RETURN_IF_ERROR(CheckEpoch(plan.epoch));
  const absl::StatusOr<const StepResult*> result = Compute(plan);
  if (!result.ok()) {
    DropEverything();
    return WithContext(result.status(), fmt::format("step {}", plan.step.value()));
  }
  const ParkedReleases released = FinishStep(plan, **result);
  reply(**result);
  for (const ParkedRelease& parked : released) parked.acknowledge(absl::OkStatus());
  return absl::OkStatus();
}

StepResult Worker::MakeResultBuffer() const {
  const std::scoped_lock accounting_lock(accounting_mutex_);
  StepResult room;
  if (model_ == nullptr) return room;
  room.chunks.reserve(model_->capacity.max_num_seqs);
  room.logprobs.reserve(MaxLogprobsPerStep(model_->capacity));
  return room;
}

void Worker::FinishAndRelease(Release release, Acknowledge acknowledge) {
  std::unique_lock accounting_lock(accounting_mutex_);
  absl::Status status = CheckEpochIsLive(release.epoch);
  if (status.ok() && !ReleaseIfDue(release)) {
    if (parked_.size() < kMaxParkedReleasesPerSlot * model_->capacity.num_slots()) {
      parked_.push_back({std::move(release), std::move(acknowledge)});
      return;
    }
    status = absl::ResourceExhaustedError("too many releases are waiting for steps");
  }
  accounting_lock.unlock();
  acknowledge(status);
}

void Worker::EndEpoch(Epoch epoch) {
  InterruptUpTo(epoch);
  const std::scoped_lock compute_lock(compute_mutex_);
  if (epoch == epoch_) DropEverything();
}

void Worker::ForgetEpochs() {
  InterruptUpTo(epoch());
  const std::scoped_lock compute_lock(compute_mutex_);
  DropEverything();
  const std::scoped_lock accounting_lock(accounting_mutex_);
  epoch_ = Epoch();
}

void Worker::Unload() {
  InterruptUpTo(epoch());
  const std::scoped_lock compute_lock(compute_mutex_);
  DropEverything();
  asleep_ = false;
  std::unique_ptr<LoadedModel> unloaded;  // Freed outside the accounting's lock, as that is slow.
  const std::scoped_lock accounting_lock(accounting_mutex_);
  unloaded.swap(model_);
}

absl::StatusOr<int64_t> Worker::Sleep(Epoch epoch) {
  const std::scoped_lock compute_lock(compute_mutex_);
  RETURN_IF_ERROR(CheckEpoch(epoch));
  if (asleep_) return 0;
  {
    const std::scoped_lock accounting_lock(accounting_mutex_);
    if (const int held = model_->accounting.num_sequences(); held > 0) {
      return NotNow("the worker cannot sleep while it holds sequences: {}", held);
    }
    model_->accounting.Clear();
  }
  RETURN_IF_ERROR(model_->arena->Release());
  asleep_ = true;
  return model_->releasable_bytes;
}

absl::StatusOr<int64_t> Worker::Wake(Epoch epoch) {
  const std::scoped_lock compute_lock(compute_mutex_);
  RETURN_IF_ERROR(CheckEpoch(epoch));
  if (!asleep_) return 0;
  RETURN_IF_ERROR(model_->arena->Reclaim());
  asleep_ = false;
  return model_->releasable_bytes;
}

WorkerState Worker::GetState() const {
  WorkerState state{.pid = getpid(), .device = device_.name};
  const std::scoped_lock accounting_lock(accounting_mutex_);
  if (model_ != nullptr) {
    state.num_sequences = model_->accounting.num_sequences();
    state.num_blocks_held = model_->accounting.blocks().num_held();
    state.last_step = last_step_;
  }
  return state;
}

Epoch Worker::epoch() const {
  const std::scoped_lock accounting_lock(accounting_mutex_);
  return epoch_;
}

WeightDigest Worker::weight_digest() const {
  const std::scoped_lock accounting_lock(accounting_mutex_);
  return model_ == nullptr ? WeightDigest() : model_->digest;
}

void Worker::InterruptUpTo(Epoch last) {
  const std::scoped_lock accounting_lock(accounting_mutex_);
  if (model_ == nullptr || epoch_ > last) return;
  masks_.Close(epoch_, NotNow("epoch {} has ended", epoch_.value()));
  if (Communicator* communicator = model_->backend->communicator()) communicator->Interrupt();
}

absl::StatusOr<const StepResult*> Worker::Compute(const StepPlan& plan) {
  ASSIGN_OR_RETURN(const std::span<Slot* const> slots, BeginStep(plan));
  return model_->runner.Run(plan, slots, model_->accounting.blocks(), masks_);
}

absl::StatusOr<std::span<Slot* const>> Worker::BeginStep(const StepPlan& plan) {
  const std::scoped_lock accounting_lock(accounting_mutex_);
  RETURN_IF_ERROR(CheckEpochIsLive(plan.epoch));
  if (asleep_) return NotNow("the worker is asleep");
  if (plan.step.value() != last_step_.value() + 1) {
    return NotNow("out of order: the last was {}", last_step_.value());
  }
  return model_->accounting.BeginStep(plan);
}

Worker::ParkedReleases Worker::FinishStep(const StepPlan& plan, const StepResult& result) {
  const std::scoped_lock accounting_lock(accounting_mutex_);
  model_->accounting.FinishStep(plan, result);
  last_step_ = plan.step;

  ParkedReleases released;
  for (auto next = parked_.begin(); next != parked_.end();) {
    const auto parked = next++;
    if (ReleaseIfDue(parked->release)) released.splice(released.end(), parked_, parked);
  }
  return released;
}

void Worker::DropEverything() {
  has_offered_ = false;
  ParkedReleases abandoned;
  {
    const std::scoped_lock accounting_lock(accounting_mutex_);
    if (model_ != nullptr) model_->accounting.Clear();
    epoch_is_live_ = false;
    abandoned.swap(parked_);
  }
  for (const ParkedRelease& parked : abandoned) {
    parked.acknowledge(NotNow("epoch {} ended before step {}", parked.release.epoch.value(),
                              parked.release.after_step.value()));
  }
}

absl::Status Worker::CheckEpoch(Epoch epoch) const {
  if (model_ == nullptr) return NotNow("the worker has not been initialised");
  if (epoch != epoch_) return NotNow("the epoch is {}, not {}", epoch_.value(), epoch.value());
  return absl::OkStatus();
}

absl::Status Worker::CheckEpochIsLive(Epoch epoch) const {
  RETURN_IF_ERROR(CheckEpoch(epoch));
  return epoch_is_live_ ? absl::OkStatus() : NotNow("epoch {} has ended", epoch.value());
}

bool Worker::ReleaseIfDue(const Release& release) {
  // A wrong `after_step` must not take a slot from under the step that is running.
  const auto is_running = [this](SequenceId sequence) {
    const Slot* slot = model_->accounting.Find(sequence);
    return slot != nullptr && slot->last_step > last_step_;
  };
  if (release.after_step > last_step_ || std::ranges::any_of(release.sequences, is_running)) {
    return false;
  }
  for (const SequenceId sequence : release.sequences) model_->accounting.Drop(sequence);
  return true;
}

}  // namespace cistern
