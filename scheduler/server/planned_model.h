#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/memory_plan.h"
#include "common/model/checkpoint.h"
#include "common/status.h"
#include "scheduler/engine/served_model.h"
#include "scheduler/plan/choose_device.h"

namespace cistern {

// The flags of every subcommand that loads a model.
struct ModelFlags {
  std::string model = "HuggingFaceTB/SmolLM2-135M-Instruct";  // A path or a hub id.
  std::string revision = "main";
  std::optional<std::string> served_name;
  ChatTemplateOptions chat;
  Device device = Device::kAuto;
  bool no_prefix_cache = false;
  bool ignore_unknown_fields = false;
  std::vector<std::string> remote_workers;  // Their addresses, by rank.
  SizingFlags sizing;
};

// A model whose files have been checked, and the plan for running it.
struct PlannedModel {
  std::filesystem::path dir;  // A folder, or a GGUF file.
  ServedModel served;
  MemoryPlan plan;
  std::string device_summary;
  uint64_t fingerprint = 0;  // Only for a model that is to run.
  ModelLayout layout;

  // What `cistern plan` had to assume for lack of files. Without a tokenizer, `served` is empty.
  std::vector<std::string> assumptions;
};

// Chooses the device and downloads what is missing. Weights are downloaded only to run them, and
// only once the other files have shown that the model is supported and fits. This reads no weights.
// `check_before_download` lets the command refuse first for a reason of its own.
absl::StatusOr<PlannedModel> PlanModel(
    const ModelFlags& flags, Purpose purpose,
    const std::function<absl::Status()>& check_before_download = absl::OkStatus);

}  // namespace cistern
