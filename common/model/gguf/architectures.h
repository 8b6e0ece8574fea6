// The GGUF architectures that Cistern runs. Each is one of its families under other names, so a
// file's metadata is translated into the config.json that the family reads.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "common/model/families/family.h"
#include "common/model/gguf/gguf_file.h"
#include "common/model/gguf/gguf_settings.h"

namespace cistern {

struct GgufArchitecture {
  std::string_view name;  // The value of general.architecture.
  const Family* family;

  // Adds what is its own to a config.json that already has the sizes.
  void (*add_fields)(GgufSettings& settings, nlohmann::json& config);

  bool has_rope = true;
  bool interleaves_heads = false;  // Of the queries and keys: see WeightPart.
  bool stacks_gate_and_up = false;
  bool may_be_tied = true;
};

// Fails for another architecture, and for a file that is not a language model.
absl::StatusOr<const GgufArchitecture*> FindArchitecture(const GgufFile& file);

}  // namespace cistern
