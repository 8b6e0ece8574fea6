#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "common/status.h"
#include "common/step.h"

namespace cistern {

// Passes masks from the thread that reads them to the step that waits for them. It holds one
// step's, as the scheduler sends no more until that step has been answered. Thread-safe.
class MaskInbox {
 public:
  // Empties it, and from now on takes the masks of this epoch.
  void Open(Epoch epoch);

  // No more masks will come, if that is the epoch. The first cause is kept.
  void Close(Epoch epoch, const absl::Status& cause);

  // Never waits. Fails if it is closed or full, or the masks are of another epoch.
  absl::Status Put(StepMasks masks);

  // Sleeps until there are masks, or until it is closed and empty. It allocates nothing.
  absl::StatusOr<StepMasks> Take();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Epoch epoch_;
  absl::Status closed_;  // OK while it is open.
  std::optional<StepMasks> masks_;
};

}  // namespace cistern
