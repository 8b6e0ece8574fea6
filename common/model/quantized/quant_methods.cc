#include "common/model/quantized/quant_methods.h"

#include <absl/strings/ascii.h>
#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "common/model/families/fields.h"

namespace cistern {
namespace {

using FieldNames = std::initializer_list<std::string_view>;

// Every module may be tried against every pattern.
constexpr size_t kMaxModulePatterns = 4096;

// The first of a field's spellings that is there, or else the first.
std::string_view SpellingIn(const ConfigReader& settings, FieldNames spellings) {
  const auto* found =
      std::ranges::find_if(spellings, [&](std::string_view field) { return settings.Has(field); });
  return found == spellings.end() ? *spellings.begin() : *found;
}

// Like ConfigReader::OneOf, but the tools take these names in either case.
std::string ReadChoice(const ConfigReader& settings, std::string_view field,
                       const std::vector<std::string_view>& supported) {
  std::string name = absl::AsciiStrToLower(settings.Text(field));
  return std::ranges::count(supported, name) > 0 ? name : settings.OneOf(field, supported);
}

void RefuseIfSet(const ConfigReader& settings, FieldNames fields, std::string_view what) {
  for (const std::string_view field : fields) {
    if (settings.IsSet(field)) settings.Refuse(field, fmt::format("{} not supported", what));
  }
}

CodeType ReadIntegerCode(const ConfigReader& settings, std::string_view field,
                         const std::vector<int>& supported, std::optional<int> fallback) {
  const int bits = settings.Size(field, 64, fallback);
  if (std::ranges::count(supported, bits) == 0) {
    settings.Refuse(field, fmt::format("{}-bit weights are not supported here (supported: {})",
                                       bits, fmt::join(supported, ", ")));
  }
  return bits == 4 ? CodeType::kInt4 : CodeType::kInt8;
}

int CheckGroupSize(const ConfigReader& settings, std::string_view field, int64_t size) {
  if (size == -1 || size > kMaxIntermediateSize) return 0;
  if (size > 0 && size % kQuantRun == 0) return static_cast<int>(size);
  settings.Refuse(field, fmt::format("groups of {} columns are not supported (supported: a "
                                     "multiple of {}, or -1 for a whole row)",
                                     size, kQuantRun));
  return 0;
}

int ReadGroupSize(const ConfigReader& settings, int fallback) {
  const std::string_view field = SpellingIn(settings, {"group_size", "q_group_size"});
  return CheckGroupSize(settings, field, settings.Integer(field, fallback == 0 ? -1 : fallback));
}

void ReadBlock(const ConfigReader& settings, std::string_view field, PackScheme& scheme) {
  const std::vector<int> block = settings.Sizes(field, 2, kMaxIntermediateSize);
  scheme.rows_per_scale = block[0];
  scheme.group_size = CheckGroupSize(settings, field, block[1]);
}

ModulePattern RegexFrom(const ConfigReader& settings, std::string_view field, std::string regex) {
  absl::StatusOr<ModulePattern> pattern = ModulePattern::Regex(std::move(regex));
  if (pattern.ok()) return *std::move(pattern);
  settings.Refuse(field, MessageOf(pattern.status()));
  return ModulePattern::Exactly("");
}

// AWQ, GPTQ and FP8 quantise the matrices of the layers, with one scheme unless `quant` has others.
void AddDefaultRule(const ConfigReader& settings, const PackScheme& scheme, QuantConfig& quant) {
  quant.rules.push_back({ModulePattern::Exactly("Linear"), scheme});
  if (scheme.is_transposed()) quant.rules.push_back({ModulePattern::Exactly("Conv1D"), scheme});
  quant.has_plain_head = !settings.Flag("lm_head", false);
}

// The settings that GPTQModel's `dynamic` can change for a module.
PackScheme ReadOverridable(const ConfigReader& settings, PackScheme scheme, bool needs_bits) {
  const bool is_awq = scheme.packing == Packing::kAwq;
  scheme.code = ReadIntegerCode(settings, SpellingIn(settings, {"bits", "w_bit", "wbits"}),
                                is_awq ? std::vector{4} : std::vector{4, 8},
                                needs_bits ? std::nullopt : std::optional(BitsOf(scheme.code)));
  scheme.group_size = ReadGroupSize(settings, scheme.group_size);
  RefuseIfSet(settings, {"adapter"}, "adapters are");
  if (is_awq) return scheme;
  scheme.is_symmetric = settings.Flag("sym", scheme.is_symmetric);
  scheme.has_activation_order = settings.Flag("desc_act", scheme.has_activation_order);
  return scheme;
}

// What AWQ and GPTQ have in common.
void ReadTransposed(const ConfigReader& settings, PackScheme scheme, QuantConfig& quant) {
  ReadChoice(settings, "pack_dtype", {"int32"});
  RefuseIfSet(settings, {"rotation"}, "rotated weights are");
  scheme = ReadOverridable(settings, scheme, scheme.packing == Packing::kGptq);
  // With static groups, the columns are quantised in activation order but grouped in their own.
  if (settings.Flag("static_groups", false)) scheme.has_activation_order = false;

  const ConfigReader dynamic = settings.Object("dynamic");
  for (const std::string& key : dynamic.Fields()) {
    const bool is_plain = key.starts_with("-:");
    ModulePattern modules =
        RegexFrom(settings, "dynamic", is_plain || key.starts_with("+:") ? key.substr(2) : key);
    if (is_plain) {
      quant.plain_modules.push_back(std::move(modules));
    } else {
      quant.rules.push_back(
          {std::move(modules), ReadOverridable(dynamic.Object(key), scheme, false)});
    }
  }
  quant.plain_modules.push_back(ModulePattern::Exactly("Embedding"));
  AddDefaultRule(settings, scheme, quant);
}

void ReadAwq(const ConfigReader& settings, QuantConfig& quant) {
  for (const char* field : {"version", "format", "checkpoint_format"}) {
    ReadChoice(settings, field, {"gemm"});
  }
  if (settings.Text("backend") == "llm-awq") {
    settings.Refuse("backend", "llm-awq's layout is not supported (supported: gemm)");
  }
  for (const std::string& part : settings.Texts("modules_to_not_convert")) {
    quant.plain_modules.push_back(
        RegexFrom(settings, "modules_to_not_convert", ".*" + ModulePattern::Escape(part)));
  }
  ReadTransposed(
      settings,
      {.packing = Packing::kAwq, .code = CodeType::kInt4, .group_size = 128, .is_symmetric = false},
      quant);
}

void ReadGptq(const ConfigReader& settings, QuantConfig& quant) {
  RefuseIfSet(settings, {"is_marlin_format"}, "Marlin's layout is");
  RefuseIfSet(settings, {"awq_gemm_checkpoint"}, "AWQ's layout under GPTQ's settings is");
  const std::string format = ReadChoice(
      settings, SpellingIn(settings, {"checkpoint_format", "format"}), {"gptq", "gptq_v2"});

  constexpr std::string_view kOnly = "modules_in_block_to_quantize";
  std::vector<std::string> only = settings.NestedTexts(kOnly);
  for (std::string& name : only) name = ModulePattern::Escape(name);
  if (!only.empty()) {
    quant.plain_modules.push_back(
        RegexFrom(settings, kOnly, fmt::format("(?!.*(?:{})$)", fmt::join(only, "|"))));
  }
  // Without `sym`, the stored zero points are used, whatever they are.
  ReadTransposed(settings,
                 {.packing = Packing::kGptq,
                  .is_symmetric = false,
                  .zero_points_stored_minus_one = format == "gptq"},
                 quant);
}

void ReadFp8(const ConfigReader& settings, QuantConfig& quant) {
  ReadChoice(settings, "fmt", {"e4m3"});
  ReadChoice(settings, "activation_scheme", {"dynamic", "static"});
  PackScheme scheme = {.code = CodeType::kFp8, .scale_type = DType::kF32};
  if (settings.Has("weight_block_size")) ReadBlock(settings, "weight_block_size", scheme);
  for (const char* field : {"modules_to_not_convert", "ignored_layers"}) {
    // As in transformers: a regex for a module or one that holds it, or the end of a name.
    for (const std::string& key : settings.Texts(field)) {
      quant.plain_modules.push_back(RegexFrom(
          settings, field,
          fmt::format(R"((?:{})(?:(?<=\.)|(?=\.|$))|.*{}$)", key, ModulePattern::Escape(key))));
    }
  }
  AddDefaultRule(settings, scheme, quant);
}

// One of compressed-tensors' `config_groups`, which may have a `format` of its own.
PackScheme ReadConfigGroup(const ConfigReader& settings, const ConfigReader& group,
                           DType model_type) {
  const std::string format =
      ReadChoice(group.Has("format") ? group : settings, "format",
                 {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized"});
  const bool is_packed = format == "pack-quantized";
  const ConfigReader weights = group.Object("weights");
  PackScheme scheme = {.packing = is_packed ? Packing::kWords : Packing::kBytes,
                       .is_symmetric = weights.Flag("symmetric", true),
                       .scale_type = model_type};
  scheme.code =
      ReadIntegerCode(weights, "num_bits", is_packed ? std::vector{4, 8} : std::vector{8}, 8);
  using Names = std::vector<std::string_view>;
  if (ReadChoice(weights, "type", is_packed ? Names{"int"} : Names{"int", "float"}) == "float") {
    scheme.code = CodeType::kFp8;
    weights.RequireFlag("symmetric", true);
  }
  weights.RequireFlag("dynamic", false);
  if (ReadChoice(weights, "strategy", {"tensor", "channel", "group", "block"}) == "block") {
    ReadBlock(weights, "block_structure", scheme);
  } else {
    scheme.group_size = ReadGroupSize(weights, 0);
  }
  if (weights.IsSet("actorder")) {
    const std::string order =
        weights.IsText("actorder")
            ? ReadChoice(weights, "actorder", {"group", "dynamic", "weight", "static"})
            : "group";
    scheme.has_activation_order = order == "group" || order == "dynamic";
  }
  const ConfigReader inputs = group.Object("input_activations");
  if (inputs.Integer("num_bits", 8) < 8) {
    inputs.Refuse("num_bits", "activations of fewer than 8 bits are not supported");
  }
  return scheme;
}

ModulePattern TargetFrom(const ConfigReader& settings, std::string_view field,
                         const std::string& target) {
  return target.starts_with("re:") ? RegexFrom(settings, field, target.substr(3))
                                   : ModulePattern::Exactly(target);
}

void ReadCompressedTensors(const ConfigReader& outer, DType model_type, QuantConfig& quant) {
  // Weights that were pruned but are stored whole are ordinary ones.
  ReadChoice(outer.Object("sparsity_config"), "format", {"dense"});
  if (outer.Object("transform_config").Has("config_groups")) {
    outer.Refuse("transform_config", "transforms are not supported");
  }
  const ConfigReader settings =
      outer.Has("quantization_config") ? outer.Object("quantization_config") : outer;

  // The library tries names, then regexes in sorted order, and then classes.
  std::map<std::pair<int, std::string>, PackScheme> schemes;
  const ConfigReader groups = settings.Object("config_groups");
  for (const std::string& name : groups.Fields()) {
    const ConfigReader group = groups.Object(name);
    if (!group.Has("weights")) continue;
    const PackScheme scheme = ReadConfigGroup(settings, group, model_type);
    for (const std::string& target : group.Texts("targets")) {
      const bool is_class = target == "Linear" || target == "Embedding";
      schemes[{is_class ? 2 : static_cast<int>(target.starts_with("re:")), target}] = scheme;
    }
  }
  for (const auto& [target, scheme] : schemes) {
    quant.rules.push_back({TargetFrom(settings, "config_groups", target.second), scheme});
  }
  for (const std::string& target : settings.Texts("ignore")) {
    quant.plain_modules.push_back(TargetFrom(settings, "ignore", target));
  }
  quant.has_plain_head = false;
}

}  // namespace

void ReadQuantMethod(const ConfigReader& settings, std::string_view assumed_method,
                     DType model_type, QuantConfig& quant) {
  const std::vector<std::string_view> methods = {"awq", "gptq", "fp8", "fbgemm_fp8",
                                                 "compressed-tensors"};
  const std::string_view field = SpellingIn(settings, {"quant_method", "method"});
  std::string method(assumed_method);
  if (settings.Has(field)) {
    const std::string name = settings.Text(field);
    const bool is_old_name = name == "sparseml" || name == "compressed_tensors";
    method = is_old_name ? "compressed-tensors" : ReadChoice(settings, field, methods);
  } else if (method.empty()) {
    RefuseIfSet(settings, {"load_in_4bit", "load_in_8bit"}, "bitsandbytes is");
    settings.Refuse(field, fmt::format("is missing, as in MLX's checkpoints, which are not "
                                       "supported (supported: {})",
                                       fmt::join(methods, ", ")));
    return;
  }

  quant.method = method;
  if (method == "awq") {
    ReadAwq(settings, quant);
  } else if (method == "gptq") {
    ReadGptq(settings, quant);
  } else if (method == "compressed-tensors") {
    ReadCompressedTensors(settings, model_type, quant);
  } else {
    ReadFp8(settings, quant);
  }
  if (quant.rules.size() + quant.plain_modules.size() > kMaxModulePatterns) {
    settings.Refuse(field, fmt::format("its settings name more than {} modules or patterns",
                                       kMaxModulePatterns));
  }
}

}  // namespace cistern
