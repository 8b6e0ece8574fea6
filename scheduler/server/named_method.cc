#include "scheduler/server/named_method.h"

#include <nlohmann/json.hpp>
#include <string>

#include "common/json_file.h"
#include "common/model/gguf/gguf_path.h"
#include "common/model/quantized/quant_config.h"

namespace cistern {
namespace {

// Empty for a checkpoint of plain numbers that is not GGUF.
absl::StatusOr<std::string> MethodOf(const std::filesystem::path& model) {
  ASSIGN_OR_RETURN(const auto gguf, FindGguf(model));
  if (gguf) return "gguf";
  const std::filesystem::path path = model / "config.json";
  ASSIGN_OR_RETURN(const nlohmann::json json, ReadJsonObject(path));
  absl::Status error;
  ASSIGN_OR_RETURN(const QuantConfig quant,
                   ReadQuantConfig(model, ConfigReader(json, &error), DType::kBf16));
  RETURN_IF_ERROR(WithContext(error, path.string()));
  return quant.method;
}

}  // namespace

absl::StatusOr<SizingFlags> SettleNamedMethod(const std::filesystem::path& model,
                                              SizingFlags flags) {
  if (flags.named_method.empty()) return flags;
  ASSIGN_OR_RETURN(const std::string method, MethodOf(model));
  // Marlin is the name of vLLM's kernel for the same files.
  if (flags.named_method == method || flags.named_method == method + "_marlin") {
    flags.quantization = Quantization::kNone;
  } else if (flags.quantization == Quantization::kNone) {
    return Invalid("--quantization {} only names a checkpoint's own method, and {}",
                   flags.named_method,
                   method.empty() ? "this one is not quantised. To quantise it as it loads, give "
                                    "int8, int4 or fp8"
                                  : fmt::format("this one's is {}. Leave the flag out", method));
  }
  flags.named_method.clear();
  return flags;
}

}  // namespace cistern
