#pragma once

#include <string>

#include "common/status.h"
#include "scheduler/hub/hub_options.h"
#include "scheduler/hub/resolve_model.h"

namespace cistern {

struct HubName {
  std::string id;   // "owner/name".
  std::string tag;  // Picks one of the repository's GGUF models. May be empty.
};

// What ResolveModel does for a model that is not local.
absl::StatusOr<ResolvedModel> ResolveHubModel(const HubName& name, const HubOptions& options,
                                              const CheckBeforeWeights& check);

}  // namespace cistern
