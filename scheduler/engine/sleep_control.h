#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "common/capacity.h"
#include "scheduler/engine/admission_gate.h"
#include "scheduler/engine/engine.h"

namespace cistern {

// Takes calls to Sleep and Wake one at a time, in order, and says what the workers must be told so
// that they match the door's mode, after a restart too. Only the step loop may use it.
class SleepControl {
 public:
  enum class Order : uint8_t { kSleep, kWake };

  // The bytes that the workers' system has left, if it says. A kernel that is short of memory kills
  // a process rather than refuse it a page, so this is asked first. A GPU just refuses.
  using ReadHeadroomBytes = std::function<std::optional<int64_t>()>;

  struct Call {
    ServerState target;  // kAsleep or kServing.
    Engine::Reply<int64_t> reply;
    Engine::Hold::weak_type caller;  // Of a Sleep. It expires when the caller leaves.
  };

  SleepControl(AdmissionGate& gate, DeviceKind device, ReadHeadroomBytes read_headroom_bytes);

  void Queue(Call call);

  // For workers that are up. `drained` is whether they hold nothing and no request waits. Each
  // order is followed by OnOrderDone or OnWorkersLost.
  std::optional<Order> NextOrder(bool drained);
  void OnOrderDone(Order order, const absl::StatusOr<int64_t>& bytes);
  void OnWorkersLost();

  // For workers that are down. New ones take all their memory before they can sleep, and a server
  // that is asleep may have lent it to another program.
  bool MayRestartWorkers();

  void FailAll(const absl::Status& reason);

 private:
  int CountCalls(ServerState target) const;
  void DropAbandonedSleeps();
  void AnswerThoseThatNeedNoWorker();
  void Answer(const absl::StatusOr<int64_t>& bytes);
  absl::Status CheckRoomToWake() const;

  AdmissionGate& gate_;
  DeviceKind device_;
  ReadHeadroomBytes read_headroom_bytes_;

  std::deque<Call> calls_;
  bool has_ordered_ = false;
  bool workers_asleep_ = false;  // All of them, for certain.
  int64_t slept_bytes_ = 0;
};

}  // namespace cistern
