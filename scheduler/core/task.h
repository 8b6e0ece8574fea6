#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "common/sampling_params.h"

namespace cistern {

// Whose cached blocks a sequence may hit: a digest of whatever separates one client from another.
using Tenant = std::array<uint8_t, 32>;

// Which prompt tokens to report logprobs for.
struct Scoring {
  int start = 1;  // From 1 to the prompt's length, which scores nothing.
  int num_top = 0;
};

// One prompt, and what to compute from it.
struct Task {
  std::vector<TokenId> prompt;
  std::shared_ptr<const SamplingParams> sampling;
  uint64_t seed = 0;  // Replaces the one in `sampling`, which a request's tasks share.
  int num_choices = 1;
  int max_tokens = 0;
  std::optional<Scoring> scoring;
  Tenant tenant{};
  bool constrained = false;  // Each of its tokens is chosen from a mask.
};

}  // namespace cistern
