#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/config_reader.h"
#include "common/model/model_spec.h"
#include "common/model/weight_table.h"

namespace cistern {

// Another prefix for tensors' names: where the TensorScheme has `listed`, a checkpoint may have
// `stored`.
struct Alias {
  std::string_view listed;
  std::string_view stored;
};

// For a model that was saved without its language-model wrapper, as LlamaModel is.
inline constexpr std::array kBareModel = {Alias{"model.", ""}};

// All that sets one kind of model apart from another.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  std::string_view other_spelling;  // Of the architecture's name, if there is one.
  ModelSpec (*read_spec)(const ConfigReader& config);
  TensorScheme tensors;
  std::span<const Alias> aliases = kBareModel;
  std::span<const std::string_view> buffers;  // A tensor with one of these in its name is skipped.
  bool has_windows = false;                   // Whether `sliding_window` can have an effect.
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

// As in transformers, `model_type` decides what runs. Training tools rename `architectures`, so an
// unexpected name there only adds a notice. It is refused if it names a model that does not
// generate text, or if the checkpoint has code of its own.
void CheckArchitectures(const ConfigReader& config, const Family& family,
                        std::vector<std::string>& notices);

}  // namespace cistern
