// Translates serialised requests into the engine's terms. Ranges are left to the validator.
#pragma once

#include <string_view>

#include "common/status.h"
#include "scheduler/engine/request/request_draft.h"

namespace cistern::grpc_api {

// Each draft has one prompt.
absl::StatusOr<RequestDraft> DecodeGenerateRequest(std::string_view bytes);
absl::StatusOr<RequestDraft> DecodeCompleteRequest(std::string_view bytes);
absl::StatusOr<RequestDraft> DecodeScoreRequest(std::string_view bytes);
absl::StatusOr<RequestDraft> DecodeTokenizeRequest(std::string_view bytes);

}  // namespace cistern::grpc_api
