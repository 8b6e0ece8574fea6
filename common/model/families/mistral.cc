// Mistral: Llama, with a sliding window in some versions.
#include "common/model/families/family.h"
#include "common/model/families/fields.h"

namespace cistern {
namespace {

ModelSpec ReadSpec(const ConfigReader& config) {
  ModelSpec spec = ReadLlamaLike(config, {.context = 131072});
  AssignWindows(config, ReadWindowSize(config, 4096), [](int /*layer*/) { return true; }, spec);
  return spec;
}

}  // namespace

constexpr Family kMistral = {.model_type = "mistral",
                             .architecture = "MistralForCausalLM",
                             .read_spec = ReadSpec,
                             .has_windows = true};

}  // namespace cistern
