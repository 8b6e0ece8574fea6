#include "scheduler/cli/planned_model.h"

#include <chrono>
#include <utility>

#include "common/model/formats/catalog.h"
#include "common/rpc/model_fingerprint.h"
#include "scheduler/cli/hub/resolve_model.h"
#include "scheduler/cli/model_identity.h"
#include "scheduler/engine/worker_process.h"

namespace cistern {
namespace {

// A driver that has to load itself first takes seconds for each GPU in the machine.
constexpr std::chrono::seconds kProbeTimeout(60);

}  // namespace

absl::StatusOr<PlannedModel> PlanModel(const ModelFlags& flags, Purpose purpose) {
  const Machine host = InspectMachine();
  const auto probe = [&] {
    return ProbeGpus(WorkerProgram(DeviceKind::kCuda), kProbeTimeout, flags.sizing.num_ranks);
  };
  ASSIGN_OR_RETURN(DeviceChoice device,
                   ChooseDevice(flags.device, flags.sizing, host, purpose, probe));

  HubOptions hub = HubOptionsFromEnvironment();
  hub.revision = flags.revision;
  hub.weights = purpose == Purpose::kRun;
  ASSIGN_OR_RETURN(std::filesystem::path dir, ResolveModel(flags.model, hub));

  ASSIGN_OR_RETURN(ModelLayout layout,
                   hub.weights || HasCheckpoint(dir) ? InspectModel(dir) : InspectModelConfig(dir));
  ASSIGN_OR_RETURN(ServedModel served, LoadServedModel(dir, flags.served_name.value_or(flags.model),
                                                       layout.spec, flags.chat));
  ASSIGN_OR_RETURN(MemoryPlan plan, PlanForDevice(layout, served.tokenizer->memory_bytes(),
                                                  flags.sizing, host, purpose, device));
  ASSIGN_OR_RETURN(const uint64_t fingerprint, hub.weights ? FingerprintOf(dir, layout) : 0);
  ASSIGN_OR_RETURN(served.fingerprint, IdentityOf(dir, fingerprint, served, flags.chat));
  return PlannedModel{std::move(dir), std::move(served), std::move(plan), std::move(device.summary),
                      fingerprint,    std::move(layout)};
}

}  // namespace cistern
