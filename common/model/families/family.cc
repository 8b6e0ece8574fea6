#include "common/model/families/family.h"

#include <algorithm>
#include <array>
#include <string>

namespace cistern {
namespace {

constexpr std::array kFamilies = {&kBaichuan, &kGemma3,  &kGemma3Text, &kGpt2,  &kInternLm2,
                                  &kLlama,    &kMistral, &kPhi3,       &kQwen2, &kQwen3};

}  // namespace

const Family& FindFamily(const ConfigReader& config) {
  std::vector<std::string_view> types(kFamilies.size());
  std::ranges::transform(kFamilies, types.begin(), &Family::model_type);
  if (!config.Has("model_type")) config.Refuse("model_type", "is missing");
  const std::string type = config.OneOf("model_type", types);
  const Family& family = **std::ranges::find(kFamilies, type, &Family::model_type);
  std::vector<std::string_view> architectures = {family.architecture};
  if (!family.other_spelling.empty()) architectures.push_back(family.other_spelling);
  config.EachOneOf("architectures", architectures);
  return family;
}

}  // namespace cistern
