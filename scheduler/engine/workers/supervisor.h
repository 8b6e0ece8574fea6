#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/model/weights_check.h"
#include "common/os/awake_clock.h"
#include "scheduler/engine/telemetry/log.h"
#include "scheduler/engine/workers/rank_connections.h"
#include "scheduler/engine/workers/worker_group.h"
#include "scheduler/engine/workers/worker_process.h"

namespace cistern {

// Keeps the workers running, through any number of epochs. A thread of its own starts the ranks or
// attaches to them, retries with back-off, and watches each step's deadline.
class Supervisor final : public WorkerGroup {
 public:
  struct Options {
    GroupSettings group;
    std::vector<std::string> remote_addresses;  // By rank. If empty, the ranks are started here.

    // After this long, a recovery begins no further attempt.
    std::chrono::milliseconds recovery_timeout{};

    // Gets each rank's description of its back end, and the digest of the model's weights, before
    // the first epoch is announced. No later epoch has other weights.
    std::function<void(const std::vector<BackendReport>&, uint64_t weights_digest)> on_first_epoch;
  };

  Supervisor(Options options, Log& log);
  ~Supervisor() override { Close(); }

  // Returns once the local workers are gone and every callback has run. No call may follow.
  void Close();

  void BeginEpoch(Reply<Epoch> on_begun, Reply<StepResult> on_result) override;
  void EndEpoch(const absl::Status& cause) override;
  void Step(const StepPlan& plan) override;
  void SendMasks(const StepMasks& masks) override;
  void FinishAndRelease(const Release& release, Done done) override;
  void GetState(Reply<std::vector<WorkerState>> reply) override;
  void Sleep(Reply<int64_t> reply) override;
  void Wake(Reply<int64_t> reply) override;

 private:
  using Clock = std::chrono::steady_clock;

  struct Listeners {
    Reply<Epoch> on_begun;
    Reply<StepResult> on_result;
  };

  bool is_remote() const { return !options_.remote_addresses.empty(); }
  std::string NameOf(size_t rank) const;

  // From the connections' thread.
  void OnResult(absl::StatusOr<StepResult> result);

  // The rest run on its own thread.
  void Run();
  std::optional<Listeners> AwaitBeginEpoch();
  absl::Status StartWithBackOff();
  absl::Status TryToStart();
  absl::StatusOr<RankConnections::Strings> LoadRanks();
  absl::StatusOr<std::vector<RankAddress>> StartProcesses();
  template <typename T>
  absl::StatusOr<T> Await(const std::function<void(Reply<T>)>& call);
  absl::Status Pause(std::chrono::milliseconds time);
  Clock::time_point Now();
  absl::Status WatchEpoch(const Listeners& listeners);
  absl::Status WithEndings(const absl::Status& cause);
  void LetGo();

  const Options options_;
  Log& log_;
  Epoch epoch_;  // The latest epoch that the ranks were told of.
  bool has_started_ = false;
  WeightsCheck weights_;
  std::vector<BackendReport> backends_;  // By rank, in the latest epoch.
  std::vector<std::unique_ptr<WorkerProcess>> processes_;

  // Changed only between epochs, when no call uses it.
  std::unique_ptr<RankConnections> ranks_;

  std::mutex mutex_;
  std::condition_variable changed_;
  AwakeClock clock_;  // No timeout counts the time for which the server was suspended.
  bool closing_ = false;
  std::optional<Listeners> next_epoch_;
  std::optional<absl::Status> ending_;  // EndEpoch's cause.
  Reply<StepResult> on_result_;         // While an epoch is live and has reported no error.
  absl::Status failure_while_starting_;
  int num_steps_under_way_ = 0;
  std::optional<Clock::time_point> step_deadline_;  // For the oldest step under way.

  std::thread thread_;  // The kernel kills the local workers if it ends.
};

}  // namespace cistern
