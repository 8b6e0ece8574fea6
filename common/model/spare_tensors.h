// Decides whether a checkpoint's unused tensors can safely be skipped.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <string_view>

namespace cistern {

enum class SpareKind : uint8_t {
  kDerived,   // A buffer that follows from config.json, or that only training uses.
  kSeparate,  // Of a module that generating text does not run, such as a value head.
  kNeeded,    // Leaving it out could change the answers.
};

// The part of a tensor's name before the first dot.
std::string_view TopModuleOf(std::string_view name);

// `model_modules` has the top module of every name that a weight of the model may be stored under.
// `family_buffers` are parts of the names of the family's own derived tensors.
SpareKind KindOfSpare(std::string_view name,
                      const std::set<std::string, std::less<>>& model_modules,
                      std::span<const std::string_view> family_buffers);

}  // namespace cistern
