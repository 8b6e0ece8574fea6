// Chooses a token from a row of scores: logits after biases, bans and penalties.
#pragma once

#include <span>

#include "common/sampling_params.h"

namespace cistern::cpu {

// Scores are scanned in runs of this many, so that a run with nothing of interest can be skipped.
inline constexpr int kRunTokens = 128;

struct DrawBuffers {
  std::span<float> scores;      // Whole runs. Minus infinity for padding and bans; no NaN.
  std::span<float> weights;     // Scratch, one for each score.
  std::span<float> run_maxima;  // Scratch, one for each run.
};

// Applies the temperature, min_p, top_k and top_p, and returns the token at which the cumulative
// probability, in order of id, passes `uniform`, which is in [0, 1). Some score must be finite.
TokenId Draw(const DrawBuffers& buffers, const SamplingRules& rules, double uniform);

}  // namespace cistern::cpu
