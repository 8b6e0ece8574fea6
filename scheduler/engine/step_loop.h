#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/field_error.h"
#include "common/serving_limits.h"
#include "scheduler/core/scheduler.h"
#include "scheduler/engine/admission_gate.h"
#include "scheduler/engine/engine.h"
#include "scheduler/engine/grammars/mask_supply.h"
#include "scheduler/engine/live_request.h"
#include "scheduler/engine/request/request_charge.h"
#include "scheduler/engine/sleep_control.h"
#include "scheduler/engine/telemetry/metrics.h"
#include "scheduler/engine/work_queue.h"
#include "scheduler/engine/workers/worker_group.h"

namespace cistern {

// The engine. One thread owns the scheduler and the live requests. Everything else reaches that
// thread as an event, and after every event it sends whatever release and step are due. So a
// release needs no later step, and no way of ending a request can forget it. Any trouble with
// the workers ends their epoch, and the next epoch computes the live sequences again.
class StepLoop final : public Engine {
 public:
  struct Options {
    Capacity capacity;
    CacheOptions cache;
    int max_queued_requests = 0;
    GrammarService* grammars =
        nullptr;  // Null if no request is constrained. Lives as the workers do.
    MaskPatience mask_patience;
    SleepControl::ReadHeadroomBytes read_headroom_bytes;

    // Called once if the workers cannot be started, or restarted. Must not block.
    std::function<void(absl::Status)> on_failure;
  };

  // The references must outlive the loop, and the loop must outlive the workers' last callback.
  StepLoop(Options options, WorkerGroup& workers, RequestMemory& memory, Metrics& metrics);
  ~StepLoop() override { Stop(); }

  // Starts the workers, and serves once they are ready.
  void Start();

  // From now on the state is kDraining. The accepted requests run on, through a recovery too.
  void RefuseRequests();

  // Ends every request with `reason`, and then the thread. Idempotent.
  void Stop(const absl::Status& reason = ShuttingDown());

  absl::StatusOr<Generation> Enqueue(ValidRequest request, ReplySize reply,
                                     Generation::Listener listener) override;
  void Abort(KeyId key, std::string request_id, Reply<int> reply) override;
  ServerState state() const override { return gate_.state(); }
  void GetStatus(Reply<ServerStatus> reply) override;
  void FlushCache(Reply<Flushed> reply) override;
  Hold BeginSleep(Reply<int64_t> reply) override;
  void Wake(Reply<int64_t> reply) override;

 private:
  enum class Workers : uint8_t { kDown, kStarting, kUp };

  // Any thread may call these.
  bool Post(std::function<void()> event);
  void RequestAdvance() {  // Has the loop look again at all that it waits for.
    Post([] {});
  }
  template <typename T>
  void Ask(Reply<T> reply, std::function<void(Reply<T>)> event);

  MaskSupply::Loop LoopForMasks();

  // The rest run on the loop.
  void Advance();
  void GrowRequests();
  void SendMasks();
  void SendRelease(const Release& release, int num_tries_left);
  void SendStep(const StepPlan& plan);
  void SendOrder(SleepControl::Order order);
  void OnStepResult(const absl::StatusOr<StepResult>& result);
  void End(RequestId id, const absl::Status& ending);

  // Makes a callback for the workers, which runs `event` on the loop unless the epoch has ended.
  template <typename Result, typename Event>
  std::function<void(Result)> InThisEpoch(Event event);
  void BeginEpoch();
  void OnEpochBegun(const absl::StatusOr<Epoch>& epoch);
  void EndEpoch(const absl::Status& cause);
  void Halt(const absl::Status& reason);

  ServerStatus SchedulerStatus() const;
  void AskWorkersForState();
  void AnswerStatus(const absl::StatusOr<ServerStatus>& status, size_t num_waiters);

  const Options options_;
  WorkerGroup& workers_;
  RequestMemory& memory_;
  Metrics& metrics_;

  AdmissionGate gate_;
  RequestCharger charger_;
  // Calls that are still owed a reply. They may outlive their clients.
  std::atomic<int> num_unanswered_ = 0;

  Scheduler scheduler_;
  MaskSupply masks_;
  std::map<RequestId, LiveRequest> requests_;
  std::set<RequestId> needing_memory_;
  SleepControl sleep_;
  Workers workers_are_ = Workers::kDown;
  uint64_t num_epochs_ended_ = 0;
  std::vector<Reply<ServerStatus>> status_waiters_;
  bool asking_workers_ = false;
  absl::Status halted_;  // Why no more steps will be sent, or OK.

  WorkQueue events_{"step-loop"};
};

}  // namespace cistern
