#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "common/backend_report.h"
#include "common/capacity.h"
#include "common/status.h"
#include "common/step.h"
#include "worker/runtime/loaded_model.h"
#include "worker/runtime/mask_inbox.h"

namespace cistern {

// One rank's side of the worker protocol, free of any transport.
//
// Thread-safe. The two calls about masks, FinishAndRelease, GetState and epoch never wait for a
// step; the other calls run one at a time. A call that names any epoch but the current one changes
// nothing, and fails with FAILED_PRECONDITION.
class Worker {
 public:
  using Acknowledge = std::function<void(const absl::Status&)>;

  explicit Worker(Device device) : device_(std::move(device)) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  // Ends the current epoch, even in the middle of a collective, and prepares a newer one: awake,
  // with no sequences and no filled blocks. Returns its offer to the other ranks. The first call
  // that succeeds loads the model; later ones must name the same model, capacity and rank.
  absl::StatusOr<std::string> Initialize(Epoch epoch, const std::filesystem::path& model_dir,
                                         const Capacity& capacity, const Membership& membership);

  // Takes every rank's offer, joins them, warms up and starts the epoch.
  absl::StatusOr<BackendReport> Connect(Epoch epoch, std::span<const std::string> offers);

  // Runs the next step on this thread and lends the result to `reply`, with no heap allocation
  // before that. Then acknowledges the releases that waited for it. A step of the current epoch
  // that is refused or fails ends the epoch.
  absl::Status Step(const StepPlan& plan, absl::FunctionRef<void(const StepResult&)> reply);

  // Takes the masks of the step that is running, or of the next. That step checks them.
  absl::Status PutMasks(StepMasks masks) { return masks_.Put(std::move(masks)); }

  // No more masks will come in this epoch, so a step that lacks its own fails with `cause`.
  void EndMasks(Epoch epoch, const absl::Status& cause) { masks_.Close(epoch, cause); }

  // An empty result with the capacity for any step's, so that copying one to it allocates nothing.
  StepResult MakeResultBuffer() const;

  // Drops the sequences once `after_step` has run, and then calls `acknowledge`, exactly once:
  // now, or on the thread that finishes that step, or with an error if the epoch ends first.
  // `acknowledge` may call only what never waits for a step.
  void FinishAndRelease(Release release, Acknowledge acknowledge);

  // Drops everything, if that is the current epoch. Steps and releases then fail until Initialize.
  void EndEpoch(Epoch epoch);

  // Ends the current epoch, and lets a new scheduler count from 1.
  void ForgetEpochs();

  // Ends the current epoch and frees the model, so that Initialize may name any other.
  void Unload();

  // Each returns the bytes that it freed or took, which is zero if it had nothing to do. Sleep is
  // refused while a sequence is held, and forgets every block. If Wake fails, the worker sleeps on.
  absl::StatusOr<int64_t> Sleep(Epoch epoch);
  absl::StatusOr<int64_t> Wake(Epoch epoch);

  WorkerState GetState() const;
  Epoch epoch() const;
  WeightDigest weight_digest() const;  // Zeros while it holds no model.

 private:
  struct ParkedRelease {
    Release release;
    Acknowledge acknowledge;
  };
  // A list, so that a step can take entries out without allocating.
  using ParkedReleases = std::list<ParkedRelease>;

  // Frees a step that waits for another rank or for masks, if the current epoch is `last` or an
  // earlier one.
  void InterruptUpTo(Epoch last);

  // These need `compute_mutex_`, and take `accounting_mutex_` themselves.
  absl::StatusOr<const StepResult*> Compute(const StepPlan& plan);
  absl::StatusOr<std::span<Slot* const>> BeginStep(const StepPlan& plan);
  ParkedReleases FinishStep(const StepPlan& plan, const StepResult& result);
  void DropEverything();

  // These need `accounting_mutex_`. For CheckEpoch, `compute_mutex_` will also do.
  absl::Status CheckEpoch(Epoch epoch) const;
  absl::Status CheckEpochIsLive(Epoch epoch) const;
  bool ReleaseIfDue(const Release& release);

  const Device device_;
  MaskInbox masks_;

  std::mutex compute_mutex_;  // Held through a whole step. Always taken first.
  bool asleep_ = false;
  bool has_offered_ = false;  // Initialize has succeeded in this epoch, and Connect is next.

  // Held only briefly. A step reads its own slots and tokens without it: no release touches them.
  mutable std::mutex accounting_mutex_;
  ParkedReleases parked_;

  // Written under both mutexes.
  std::unique_ptr<LoadedModel> model_;
  Epoch epoch_;
  bool epoch_is_live_ = false;
  StepId last_step_;
};

}  // namespace cistern
