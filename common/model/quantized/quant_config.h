// The settings of a quantised safetensors checkpoint: which modules are quantised, and how.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/model/config_reader.h"
#include "common/model/quantized/module_pattern.h"
#include "common/model/quantized/pack_scheme.h"
#include "common/status.h"

namespace cistern {

// Where AutoGPTQ and AutoAWQ have kept the settings, if config.json lacks them.
inline constexpr std::array kQuantConfigFiles = {"quantize_config.json", "quant_config.json"};

struct QuantConfig {
  struct Rule {
    ModulePattern modules;
    PackScheme scheme;
  };

  // The scheme of the first rule that matches, if any does.
  absl::StatusOr<std::optional<PackScheme>> SchemeOf(const Module& module) const;

  // The same, but none if the settings leave the module in plain numbers. Tools write those lists
  // loosely, so they count only until the tensors can be seen.
  absl::StatusOr<std::optional<PackScheme>> ExpectedSchemeOf(const Module& module) const;

  std::filesystem::path source;  // Empty if the model has no such settings.
  std::string method;            // Its `quant_method`, in today's spelling.
  std::vector<Rule> rules;
  std::vector<ModulePattern> plain_modules;
  bool has_plain_head = true;
};

// From `config`, which reads config.json in `dir` and receives its errors. Failing that, from the
// first of kQuantConfigFiles. `model_type` is that of the plain weights.
absl::StatusOr<QuantConfig> ReadQuantConfig(const std::filesystem::path& dir,
                                            const ConfigReader& config, DType model_type);

}  // namespace cistern
