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

// Takes calls to Sleep and Wake one at a time, in order. It says which order to send the workers so
// that they match the gate's mode, after a restart too. Only the step loop may use it.
class SleepControl {
 public:
  enum class Order : uint8_t { kSleep, kWake };

  // Returns the free bytes on the workers' host, if that is known. A kernel that is short of memory
  // kills a process rather than refuse it a page, so this is checked before a wake. A GPU needs no
  // such check, as its allocation simply fails.
  using ReadHeadroomBytes = std::function<std::optional<int64_t>()>;

  struct Call {
    ServerState target;  // kAsleep or kServing.
    Engine::Reply<int64_t> reply;
    Engine::Hold::weak_type caller;  // For a Sleep: expires when the caller disconnects.
  };

  SleepControl(AdmissionGate& gate, DeviceKind device, ReadHeadroomBytes read_headroom_bytes);

  void Queue(Call call);

  // Call this while the workers are up. `drained` is whether they hold nothing and no request
  // waits. Each order that it returns must be followed by OnOrderDone or OnWorkersLost.
  std::optional<Order> NextOrder(bool drained);
  void OnOrderDone(Order order, const absl::StatusOr<int64_t>& bytes);
  void OnWorkersLost();

  // Call this while the workers are down. New workers allocate all their memory before they can
  // sleep, and another program may be using the memory that a sleeping server gave back.
  bool MayRestartWorkers();

  void FailAll(const absl::Status& reason);

 private:
  int CountCalls(ServerState target) const;
  void DropAbandonedSleeps();
  void AnswerThoseThatNeedNoWorker();
  void Answer(const absl::StatusOr<int64_t>& bytes);
  absl::Status CheckMemoryToWake() const;

  AdmissionGate& gate_;
  DeviceKind device_;
  ReadHeadroomBytes read_headroom_bytes_;

  std::deque<Call> calls_;
  bool has_ordered_ = false;
  bool workers_asleep_ = false;  // Whether every worker is known to be asleep.
  int64_t slept_bytes_ = 0;
};

}  // namespace cistern
