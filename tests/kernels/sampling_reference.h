// Sampling in float64, by sorting.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/sampling_params.h"

namespace cistern {

// All that a draw depends on, but the logits.
struct DrawRequest {
  int position() const { return static_cast<int>(prompt.size() + generated.size()); }

  SamplingRules rules;
  std::vector<LogitBias> biases;
  std::vector<TokenId> banned;
  std::vector<TokenId> prompt;
  std::vector<TokenId> generated;
  int choice = 0;
  std::vector<TokenId> allowed;  // By its mask. Empty if it has none.
};

// The number in [0, 1) that decides the draw.
double ReferenceUniform(const DrawRequest& request);

std::vector<double> ReferenceProbabilities(std::span<const float> logits,
                                           const DrawRequest& request);

// Whether `token` is where the cumulative probability, in order of id, passes the request's
// uniform, to within what arithmetic in f32 can move that or a cut.
bool IsReferenceDraw(TokenId token, std::span<const float> logits, const DrawRequest& request);

}  // namespace cistern
