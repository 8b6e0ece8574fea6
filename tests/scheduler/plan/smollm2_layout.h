#pragma once

#include "common/model/checkpoint.h"
#include "tests/support/temp_dir.h"

namespace cistern {

// SmolLM2-135M's shape.
inline ModelLayout SmolLm2Layout() {
  const TempDir dir;
  WriteFile(dir.path() / "config.json", R"({
      "model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152,
      "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
      "max_position_embeddings": 8192, "tie_word_embeddings": true, "torch_dtype": "bfloat16"})");
  return InspectModelConfig(dir.path()).value();
}

}  // namespace cistern
