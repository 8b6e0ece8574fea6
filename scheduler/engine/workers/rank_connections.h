#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/backend_report.h"
#include "common/capacity.h"
#include "common/model/weights_check.h"
#include "common/rpc/worker_credentials.h"
#include "scheduler/engine/workers/worker_group.h"

namespace cistern {

// How to reach the ranks and what to tell them, in every epoch.
struct GroupSettings {
  std::string model_dir;           // With symbolic links resolved.
  std::string fallback_model_dir;  // As the user named it.
  uint64_t model_fingerprint = 0;
  Capacity capacity;
  bool workers_choose_threads = false;
  std::chrono::milliseconds step_timeout{};
  WorkerCredentials credentials;
  std::string scheduler_id;  // Unique to this scheduler.
};

struct RankAddress {
  std::string target;  // The address, as gRPC takes it.
  std::string name;    // If not empty, a prefix for this rank's errors.
};

// One epoch's gRPC connections, one to each rank. A call goes to every rank, and its reply comes
// when all have answered or one has failed, on one thread that this owns. A rank that answers no
// ping for the step timeout fails all of its calls. Thread-safe.
class RankConnections {
 public:
  template <typename T>
  using Reply = WorkerGroup::Reply<T>;
  using Strings = std::vector<std::string>;
  using BackendReports = std::vector<BackendReport>;  // By rank.

  struct Initialized {
    std::string offer;
    LoadReport load;
  };

  // `settings` must outlive it.
  RankConnections(const std::vector<RankAddress>& addresses, const GroupSettings& settings,
                  Epoch epoch);

  // Cancels what is under way, and waits for every reply to have run.
  ~RankConnections();

  // With `wait`, a rank that is not listening yet is no failure until the timeout.
  void GetState(std::chrono::milliseconds timeout, bool wait,
                Reply<std::vector<WorkerState>> reply);

  // An epoch starts with these three, in turn. `on_result` gets each step's result once every rank
  // has given the same one, and then at most one error.
  void Open(Reply<StepResult> on_result);
  void Initialize(std::span<const std::optional<WeightDigest>> expected_by_rank,
                  Reply<std::vector<Initialized>> reply);
  void Connect(const Strings& offers, Reply<BackendReports> backends);

  // At most kMaxStepsUnderWay may be without their results.
  void Step(const StepPlan& plan);
  void SendMasks(const StepMasks& masks);

  void FinishAndRelease(const Release& release, std::chrono::milliseconds timeout,
                        WorkerGroup::Done done);
  void Sleep(Reply<int64_t> reply);
  void Wake(Reply<int64_t> reply);

 private:
  class Calls;
  const GroupSettings& settings_;
  Epoch epoch_;
  std::unique_ptr<Calls> calls_;
};

}  // namespace cistern
