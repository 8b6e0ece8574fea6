#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "common/status.h"
#include "common/step.h"

namespace cistern {

// Treats all the ranks as one: a call goes to each, and is done when each has answered. No call
// blocks. A call's callback runs at most once, on any thread, and must not block either. After
// EndEpoch it may never run.
class WorkerGroup {
 public:
  template <typename T>
  using Reply = std::function<void(absl::StatusOr<T>)>;
  using Done = std::function<void(absl::Status)>;

  virtual ~WorkerGroup() = default;

  // Starts the ranks or attaches to them. It retries for as long as that may succeed, so an error
  // is final. On success the ranks are awake and hold nothing. `on_result` gets each step's result
  // in order, and an error if a rank dies or stalls, whether or not a step is under way.
  virtual void BeginEpoch(Reply<Epoch> on_begun, Reply<StepResult> on_result) = 0;

  // Disconnects from the ranks, and kills those that this process started.
  virtual void EndEpoch(const absl::Status& cause) = 0;

  // The rest are for an epoch that has begun.

  virtual void Step(const StepPlan& plan) = 0;
  virtual void SendMasks(const StepMasks& masks) = 0;

  // Fails if the call or its answer is lost.
  virtual void FinishAndRelease(const Release& release, Done done) = 0;

  // DEADLINE_EXCEEDED if a rank is slow to answer.
  virtual void GetState(Reply<std::vector<WorkerState>> reply) = 0;

  // Each replies with the bytes that were freed or taken. After a failure, some ranks may have
  // obeyed.
  virtual void Sleep(Reply<int64_t> reply) = 0;
  virtual void Wake(Reply<int64_t> reply) = 0;
};

}  // namespace cistern
