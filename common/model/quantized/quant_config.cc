#include "common/model/quantized/quant_config.h"

#include <nlohmann/json.hpp>

#include "common/json_file.h"
#include "common/model/quantized/quant_methods.h"

namespace cistern {

absl::StatusOr<std::optional<PackScheme>> QuantConfig::SchemeOf(const Module& module) const {
  for (const Rule& rule : rules) {
    const absl::StatusOr<bool> matches = rule.modules.Matches(module);
    if (!matches.ok()) return WithContext(matches.status(), source.string());
    if (*matches) return rule.scheme;
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<PackScheme>> QuantConfig::ExpectedSchemeOf(
    const Module& module) const {
  if (module.is_head && has_plain_head) return std::nullopt;
  for (const ModulePattern& plain : plain_modules) {
    const absl::StatusOr<bool> matches = plain.Matches(module);
    if (!matches.ok()) return WithContext(matches.status(), source.string());
    if (*matches) return std::nullopt;
  }
  return SchemeOf(module);
}

absl::StatusOr<QuantConfig> ReadQuantConfig(const std::filesystem::path& dir,
                                            const ConfigReader& config, DType model_type) {
  QuantConfig quant;
  for (const ConfigReader& holder : {config, config.Object("text_config")}) {
    for (const char* field : {"quantization_config", "compression_config"}) {
      if (!holder.Has(field)) continue;
      quant.source = dir / "config.json";
      const ConfigReader settings = holder.Object(field);
      const bool is_compressed = std::string_view(field) == "compression_config";
      ReadQuantMethod(settings, is_compressed ? "compressed-tensors" : "", model_type, quant);
      return quant;
    }
  }
  for (const char* name : kQuantConfigFiles) {
    const absl::StatusOr<nlohmann::json> json = ReadJsonObject(dir / name);
    if (absl::IsNotFound(json.status())) continue;
    RETURN_IF_ERROR(json.status());
    quant.source = dir / name;
    absl::Status error;
    const ConfigReader settings(*json, &error);
    const bool is_awq = settings.Has("w_bit") || settings.Has("zero_point");
    ReadQuantMethod(settings, is_awq ? "awq" : "gptq", model_type, quant);
    RETURN_IF_ERROR(WithContext(error, quant.source.string()));
    break;
  }
  return quant;
}

}  // namespace cistern
