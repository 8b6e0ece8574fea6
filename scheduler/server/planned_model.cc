#include "scheduler/server/planned_model.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "common/model/formats/catalog.h"
#include "common/model/gguf/gguf_path.h"
#include "common/model/quantized/quantized_tensor.h"
#include "common/rpc/model_fingerprint.h"
#include "scheduler/engine/workers/worker_process.h"
#include "scheduler/hub/resolve_model.h"
#include "scheduler/plan/byte_size.h"
#include "scheduler/server/model_hash.h"
#include "scheduler/server/named_method.h"

namespace cistern {
namespace {

namespace fs = std::filesystem;

// A driver that has to load itself first takes seconds for each GPU in the machine.
constexpr std::chrono::seconds kProbeTimeout(60);

// A generous size to assume for a tokenizer whose files are missing.
constexpr int64_t kAssumedTokenizerBaseBytes = kMiB;
constexpr int64_t kAssumedBytesPerToken = 128;

absl::StatusOr<ServedModel> LoadText(const fs::path& dir, const ModelFlags& flags,
                                     const ModelSpec& spec) {
  ASSIGN_OR_RETURN(ServedModel served,
                   LoadServedModel(dir, flags.served_name.value_or(flags.model), spec, flags.chat));
  served.ignore_unknown_fields = flags.ignore_unknown_fields;
  return served;
}

// Many a config.json says float32, or nothing, although the weights have 16 bits. Believing it
// would refuse a model that fits, so the checkpoint's size overrules it.
void NarrowToFit(int64_t checkpoint_bytes, ModelLayout& layout) {
  int64_t declared_bytes = 0;
  for (const Weight& weight : layout.weights) {
    if (weight.kind != WeightKind::kMatrix) continue;
    for (const WeightPart& part : weight.parts) {
      declared_bytes +=
          part.rows * (part.quantized == nullptr
                           ? BytesOf(part.format, weight.cols)
                           : PackedRowBytes(part.quantized->traits().format, weight.cols));
    }
  }
  if (declared_bytes <= checkpoint_bytes) return;
  for (Weight& weight : layout.weights) {
    if (weight.kind != WeightKind::kMatrix || weight.format != StorageFormat::kF32) continue;
    weight.format = StorageFormat::kBf16;
    for (WeightPart& part : weight.parts) part.format = StorageFormat::kBf16;
  }
}

// Checks a model before its weights are downloaded. Fails only if PlanToRun would fail afterwards.
absl::Status CheckWithoutWeights(const fs::path& dir, int64_t checkpoint_bytes,
                                 const ModelFlags& flags, const Machine& host,
                                 DeviceChoice device) {
  ASSIGN_OR_RETURN(ModelLayout layout, InspectModelConfig(dir));
  NarrowToFit(checkpoint_bytes, layout);
  ASSIGN_OR_RETURN(const ServedModel served, LoadText(dir, flags, layout.spec));
  return PlanForDevice(layout, served.tokenizer->memory_bytes(), flags.sizing, host, Purpose::kRun,
                       device)
      .status();
}

absl::StatusOr<PlannedModel> PlanToRun(fs::path dir, const ModelFlags& flags, const Machine& host,
                                       DeviceChoice& device) {
  PlannedModel model{.dir = std::move(dir)};
  ASSIGN_OR_RETURN(model.layout, InspectModel(model.dir));
  ASSIGN_OR_RETURN(model.served, LoadText(model.dir, flags, model.layout.spec));
  ASSIGN_OR_RETURN(model.plan, PlanForDevice(model.layout, model.served.tokenizer->memory_bytes(),
                                             flags.sizing, host, Purpose::kRun, device));
  model.device_summary = device.summary;
  ASSIGN_OR_RETURN(model.fingerprint, FingerprintOf(model.dir, model.layout));
  ASSIGN_OR_RETURN(model.served.fingerprint, IdentityOf(model.dir, model.fingerprint, model.served,
                                                        flags.chat, model.plan.capacity));
  return model;
}

// From the weights' headers if they are all there, and otherwise from config.json.
absl::Status FindLayoutToShow(bool has_only_headers, PlannedModel& model) {
  if (has_only_headers) {
    ASSIGN_OR_RETURN(model.layout, InspectModelConfig(model.dir));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::optional<fs::path> gguf, FindGguf(model.dir));
  if (gguf || HasCheckpoint(model.dir)) {
    absl::StatusOr<ModelLayout> layout = InspectModel(model.dir);
    if (gguf || !absl::IsNotFound(layout.status())) {
      ASSIGN_OR_RETURN(model.layout, std::move(layout));
      return absl::OkStatus();
    }
  }
  ASSIGN_OR_RETURN(model.layout, InspectModelConfig(model.dir));
  const auto matrix = std::ranges::find(model.layout.weights, WeightKind::kMatrix, &Weight::kind);
  model.assumptions.push_back(fmt::format(
      "assumed from config.json that the weights are {}, as their files are not all there",
      NameOf(HasQuantizedMatrix(model.layout) ? StorageFormat::kQuantized : matrix->format)));
  return absl::OkStatus();
}

absl::StatusOr<int64_t> FindTokenizerBytesToShow(const ModelFlags& flags, PlannedModel& model) {
  absl::StatusOr<ServedModel> served = LoadText(model.dir, flags, model.layout.spec);
  if (!absl::IsNotFound(served.status())) {
    ASSIGN_OR_RETURN(model.served, std::move(served));
    return model.served.tokenizer->memory_bytes();
  }
  const int vocab_size = model.layout.spec.vocab_size;
  const int64_t bytes = kAssumedTokenizerBaseBytes + (kAssumedBytesPerToken * vocab_size);
  model.assumptions.push_back(
      fmt::format("assumed that the tokenizer takes {} for {} tokens, as its files are not there",
                  FormatMiB(bytes), vocab_size));
  return bytes;
}

absl::StatusOr<PlannedModel> PlanToShow(const ResolvedModel& files, const ModelFlags& flags,
                                        const Machine& host, DeviceChoice& device) {
  PlannedModel model{.dir = files.path};
  RETURN_IF_ERROR(FindLayoutToShow(files.has_only_headers, model));
  ASSIGN_OR_RETURN(const int64_t tokenizer_bytes, FindTokenizerBytesToShow(flags, model));
  ASSIGN_OR_RETURN(model.plan, PlanForDevice(model.layout, tokenizer_bytes, flags.sizing, host,
                                             Purpose::kShow, device));
  if (device.is_assumed) {
    model.assumptions.push_back(device.summary);
  } else {
    model.device_summary = device.summary;
  }
  return model;
}

}  // namespace

absl::StatusOr<PlannedModel> PlanModel(const ModelFlags& flags, Purpose purpose,
                                       const std::function<absl::Status()>& check_before_download) {
  const Machine host = InspectMachine();
  const auto probe = [&] {
    return ProbeGpus(WorkerProgram(DeviceKind::kCuda), kProbeTimeout, flags.sizing.num_ranks);
  };
  ASSIGN_OR_RETURN(DeviceChoice device,
                   ChooseDevice(flags.device, flags.sizing, host, purpose, probe));

  HubOptions hub = HubOptionsFromEnvironment();
  hub.revision = flags.revision;
  hub.weights = purpose == Purpose::kRun;
  ModelFlags settled = flags;
  const auto check = [&](const fs::path& dir, int64_t checkpoint_bytes) -> absl::Status {
    RETURN_IF_ERROR(check_before_download());
    ASSIGN_OR_RETURN(settled.sizing, SettleNamedMethod(dir, flags.sizing));
    return CheckWithoutWeights(dir, checkpoint_bytes, settled, host, device);
  };
  ASSIGN_OR_RETURN(const ResolvedModel files, ResolveModel(flags.model, hub, check));
  ASSIGN_OR_RETURN(settled.sizing, SettleNamedMethod(files.path, flags.sizing));
  return purpose == Purpose::kRun ? PlanToRun(files.path, settled, host, device)
                                  : PlanToShow(files, settled, host, device);
}

}  // namespace cistern
