#include "common/model/spare_tensors.h"

#include <algorithm>
#include <array>

namespace cistern {
namespace {

using Words = std::span<const std::string_view>;

constexpr auto kBuffers = std::to_array<std::string_view>({"rotary_emb.", "._extra_state"});

// Adapters and tuned prompts. They change the answers, whichever module they are stored under.
constexpr auto kTunings = std::to_array<std::string_view>(
    {"lora_", "ia3_", "modules_to_save", "prompt_embeddings", "prompt_encoder", "prefix_encoder"});

// Modules that are stored beside the layers, and serve other inputs or other outputs.
constexpr auto kSideModules = std::to_array<std::string_view>(
    {"vision", "visual", "image", "audio", "projector", "mtp", "v_head", "value_head", "score"});

bool HasAny(std::string_view name, Words words) {
  return std::ranges::any_of(
      words, [name](std::string_view word) { return name.find(word) != std::string_view::npos; });
}

}  // namespace

std::string_view TopModuleOf(std::string_view name) { return name.substr(0, name.find('.')); }

SpareKind KindOfSpare(std::string_view name,
                      const std::set<std::string, std::less<>>& model_modules,
                      Words family_buffers) {
  if (HasAny(name, kBuffers) || HasAny(name, family_buffers)) return SpareKind::kDerived;
  const std::string_view top = TopModuleOf(name);
  // A parameter outside any module, such as `logit_scale`, belongs to the model itself.
  if (HasAny(name, kTunings) || top == name) return SpareKind::kNeeded;
  const bool is_separate = !model_modules.contains(top) ||
                           HasAny(TopModuleOf(name.substr(top.size() + 1)), kSideModules);
  return is_separate ? SpareKind::kSeparate : SpareKind::kNeeded;
}

}  // namespace cistern
