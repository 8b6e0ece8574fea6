#include "common/model/families/family.h"

#include <algorithm>
#include <array>
#include <string>

#include "common/model/formats/stored_tensor.h"

namespace cistern {
namespace {

constexpr std::array kFamilies = {&kBaichuan, &kGemma3,  &kGemma3Text, &kGpt2,  &kInternLm2,
                                  &kLlama,    &kMistral, &kPhi3,       &kQwen2, &kQwen3};

// True of a class with a language-model head. Also true of one with no head at all, as its
// embedding table may serve as a tied head.
bool GeneratesText(std::string_view architecture) {
  const auto has = [architecture](std::string_view word) {
    return architecture.find(word) != std::string_view::npos;
  };
  if (has("CausalLM") || has("LMHead") || has("ForConditionalGeneration")) return true;
  return architecture.ends_with("Model") && !has("For") && !has("Reward");
}

}  // namespace

const Family& FindFamily(const ConfigReader& config) {
  std::vector<std::string_view> types(kFamilies.size());
  std::ranges::transform(kFamilies, types.begin(), &Family::model_type);
  if (!config.Has("model_type")) config.Refuse("model_type", "is missing");
  const std::string type = config.OneOf("model_type", types);
  return **std::ranges::find(kFamilies, type, &Family::model_type);
}

void CheckArchitectures(const ConfigReader& config, const Family& family,
                        std::vector<std::string>& notices) {
  constexpr std::string_view kField = "architectures";
  for (const std::string& stated : config.Texts(kField)) {
    // PyTorch's FSDP puts its name before that of the class that it wraps.
    const std::string name = stated.starts_with("FSDP") ? stated.substr(4) : stated;
    if (name == family.architecture || name == family.other_spelling) continue;
    const auto refuse = [&](std::string_view reason) {
      config.Refuse(kField, fmt::format(R"("{}" {} (supported: {}))", Printable(stated), reason,
                                        family.architecture));
    };
    if (!GeneratesText(name)) refuse("is not a model that generates text");
    if (config.Has("auto_map")) refuse("needs the code in auto_map, which is never run");
    notices.push_back(fmt::format("config.json names the architecture {}, which runs as {}",
                                  Printable(stated), family.architecture));
  }
}

}  // namespace cistern
