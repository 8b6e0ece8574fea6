// How quantisation settings pick out a model's modules.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/status.h"

struct pcre2_real_code_8;

namespace cistern {

// The module of PyTorch that holds a matrix.
struct Module {
  std::vector<std::string> names;  // Each way that a checkpoint may spell it.
  std::string_view class_name;     // "Linear", "Embedding" or "Conv1D".
  bool is_head = false;
};

class ModulePattern {
 public:
  // Matches a whole name, or a class.
  static ModulePattern Exactly(std::string name) { return {std::move(name), nullptr}; }

  // Matches at the start of a name, as Python's re.match does.
  static absl::StatusOr<ModulePattern> Regex(std::string regex);

  // A regex that matches just this text.
  static std::string Escape(std::string_view text);

  // Fails if a regex takes too many steps.
  absl::StatusOr<bool> Matches(const Module& module) const;

 private:
  ModulePattern(std::string text, std::shared_ptr<pcre2_real_code_8> regex)
      : text_(std::move(text)), regex_(std::move(regex)) {}

  std::string text_;
  std::shared_ptr<pcre2_real_code_8> regex_;
};

}  // namespace cistern
