#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "common/status.h"
#include "scheduler/engine/served_model.h"

namespace cistern {

// Sixteen hex digits for all that decides a model's answers: its weights, tokenizer, chat template
// and generation settings, but not its name or folder. Batch output keeps it, so for a model that
// any release has run it must never change.
absl::StatusOr<std::string> IdentityOf(const std::filesystem::path& dir,
                                       uint64_t weights_fingerprint, const ServedModel& model,
                                       const ChatTemplateOptions& chat);

}  // namespace cistern
