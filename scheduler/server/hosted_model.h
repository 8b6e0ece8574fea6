#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "common/rpc/worker_credentials.h"
#include "common/status.h"
#include "scheduler/engine/services.h"
#include "scheduler/engine/step_loop.h"
#include "scheduler/engine/telemetry/log.h"
#include "scheduler/engine/workers/supervisor.h"
#include "scheduler/server/planned_model.h"
#include "scheduler/server/shutdown.h"

namespace cistern {

// The flags of every subcommand that runs a model.
struct HostFlags {
  ModelFlags model;
  std::optional<double> step_timeout_seconds;
  double recovery_timeout_seconds = 600;
  WorkerCredentials worker_credential_files;
  std::string metrics_prefix = "cistern_";
};

inline std::chrono::milliseconds FromSeconds(double seconds) {
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

// The engine and its workers, put together as `serve` and `batch` both need them. A failure that it
// cannot recover from is passed to `shutdown`. The arguments must outlive it.
class HostedModel {
 public:
  static absl::StatusOr<std::unique_ptr<HostedModel>> Create(const HostFlags& flags,
                                                             const PlannedModel& model,
                                                             Shutdown& shutdown, Log& log);
  ~HostedModel() { Stop(); }

  const Services& services() const { return services_; }

  // Starts the workers and waits until they are ready. If a signal or a failure comes first,
  // returns that reason to shut down.
  std::optional<absl::Status> Start();

  // Refuses new requests from now on. The accepted ones run on.
  void RefuseRequests() { engine_.RefuseRequests(); }

  // Ends every request with `reason`, and stops the workers. Idempotent.
  void Stop(const absl::Status& reason = ShuttingDown());

 private:
  HostedModel(const HostFlags& flags, const PlannedModel& model, GroupSettings group,
              uint64_t settings_hash, Shutdown& shutdown, Log& log);

  Shutdown& shutdown_;
  bool stopped_ = false;

  // In the order that they depend on each other.
  ModelIdentity identity_;
  Metrics metrics_;
  RequestMemory memory_;
  Validator validator_;
  Supervisor workers_;
  std::unique_ptr<GrammarService> grammars_;  // Null if the plan has no room for it.
  StepLoop engine_;
  Intake intake_;
  const Services services_;
};

}  // namespace cistern
