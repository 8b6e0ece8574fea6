#pragma once

#include <span>
#include <string_view>

#include "common/model/config_reader.h"
#include "common/model/model_spec.h"
#include "common/model/weight_table.h"

namespace cistern {

// Some checkpoints have `stored` at the start of a name, where the scheme has `listed`.
struct Alias {
  std::string_view listed;
  std::string_view stored;
};

// All that sets one kind of model apart from another.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  std::string_view other_spelling;  // Of the architecture, if there is one.
  ModelSpec (*read_spec)(const ConfigReader& config);
  TensorScheme tensors;
  std::span<const Alias> aliases;
  std::span<const std::string_view> unused;  // A tensor with one of these in its name is skipped.
};

extern const Family kBaichuan;
extern const Family kGemma3;
extern const Family kGemma3Text;
extern const Family kGpt2;
extern const Family kInternLm2;
extern const Family kLlama;
extern const Family kMistral;
extern const Family kPhi3;
extern const Family kQwen2;
extern const Family kQwen3;

// The family that `config` names. If there is none, the reader's error says so.
const Family& FindFamily(const ConfigReader& config);

}  // namespace cistern
