// The validator's rules for the sampling fields. Each error names its field.
#pragma once

#include <cstdint>
#include <string_view>

#include "common/sampling_params.h"
#include "common/status.h"
#include "scheduler/engine/request/request_draft.h"
#include "scheduler/engine/served_model.h"

namespace cistern {

// An integer from `low` to `high`.
absl::StatusOr<int> CheckInteger(std::string_view field, int64_t value, int64_t low, int64_t high);

// How many alternatives to report for a position. A small vocabulary may have fewer than asked for.
absl::StatusOr<int> CheckNumTop(std::string_view field, int64_t value, int vocab_size);

absl::Status CheckText(std::string_view field, std::string_view text, size_t max_bytes);
absl::Status CheckToken(std::string_view field, int64_t token, int vocab_size);

// `defaults`, with each field that the draft sets replaced. The seed is left alone.
absl::StatusOr<SamplingRules> CheckRules(const SamplingDraft& draft, SamplingRules defaults);

absl::StatusOr<SamplingParams> CheckSampling(const SamplingDraft& draft, const ServedModel& model);

}  // namespace cistern
