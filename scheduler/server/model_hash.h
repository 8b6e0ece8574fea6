#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "common/capacity.h"
#include "common/status.h"
#include "scheduler/engine/served_model.h"

namespace cistern {

// A hash of all but the weights that decides a model's answers: its configuration, tokenizer, chat
// template and generation settings, and what is quantised on request, but not its name or folder.
absl::StatusOr<uint64_t> HashSettings(const std::filesystem::path& dir, const ServedModel& model,
                                      const ChatTemplateOptions& chat, const Capacity& capacity);

// Sixteen hex digits, for a ModelIdentity. Batch output keeps them, so for a model that any release
// has run they must never change.
std::string FullIdentityOf(uint64_t settings_hash, uint64_t weights_digest);

// The identity in the output of older batch jobs, which covers only samples of the weights. It must
// never change either.
absl::StatusOr<std::string> IdentityOf(const std::filesystem::path& dir,
                                       uint64_t weights_fingerprint, const ServedModel& model,
                                       const ChatTemplateOptions& chat, const Capacity& capacity);

}  // namespace cistern
