#include "tests/kernels/sampling_reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

namespace cistern {
namespace {

// Scores under 16 carry a few roundings of 2^-21, which a temperature of 0.5 doubles in a weight.
constexpr float kWeightError = 4e-6F;

// The first output of SplitMix64 from this state.
uint64_t SplitMix64(uint64_t state) {
  uint64_t z = state + 0x9E3779B97F4A7C15U;
  z = (z ^ (z >> 30U)) * 0xBF58476D1CE4E5B9U;
  z = (z ^ (z >> 27U)) * 0x94D049BB133111EBU;
  return z ^ (z >> 31U);
}

std::vector<double> ReferenceScores(std::span<const float> logits, const DrawRequest& request) {
  std::vector<double> scores(logits.begin(), logits.end());
  for (const auto [token, bias] : request.biases) scores[token] += bias;
  constexpr double kNever = -std::numeric_limits<double>::infinity();
  std::vector<bool> allowed(scores.size(), request.allowed.empty());
  for (const TokenId token : request.allowed) allowed[token] = true;
  std::vector<bool> unbanned = allowed;
  for (const TokenId token : request.banned) unbanned[token] = false;
  if (std::count(unbanned.begin(), unbanned.end(), true) > 0) allowed = unbanned;
  for (size_t token = 0; token < scores.size(); ++token) {
    if (!allowed[token]) scores[token] = kNever;
  }
  std::vector<double> counts(scores.size());
  for (const TokenId token : request.generated) ++counts[token];
  std::vector<bool> in_prompt(scores.size());
  for (const TokenId token : request.prompt) in_prompt[token] = true;

  const SamplingRules& rules = request.rules;
  for (size_t token = 0; token < scores.size(); ++token) {
    const double count = counts[token];
    double& score = scores[token];
    if (count > 0 || in_prompt[token]) {
      score *= score < 0 ? rules.repetition_penalty : 1.0 / rules.repetition_penalty;
    }
    score -= (count * rules.frequency_penalty) + (count > 0 ? rules.presence_penalty : 0);
  }
  return scores;
}

}  // namespace

double ReferenceUniform(const DrawRequest& request) {
  const uint64_t of_choice = SplitMix64(SplitMix64(request.rules.seed) + request.choice);
  return std::ldexp(static_cast<double>(SplitMix64(of_choice + request.position()) >> 11U), -53);
}

std::vector<double> ReferenceProbabilities(std::span<const float> logits,
                                           const DrawRequest& request) {
  const std::vector<double> scores = ReferenceScores(logits, request);
  const SamplingRules& rules = request.rules;
  std::vector<TokenId> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](TokenId token) { return std::pair(-scores[token], token); });

  std::vector<double> weights = {1};
  for (const TokenId token : std::span(order).subspan(1)) {
    if (rules.temperature == 0 || std::ssize(weights) == rules.top_k) break;
    const double weight = std::exp((scores[token] - scores[order[0]]) / rules.temperature);
    if (weight < rules.min_p) break;
    weights.push_back(weight);
  }
  const double goal = rules.top_p * std::accumulate(weights.begin(), weights.end(), 0.0);
  double mass = weights[0];
  size_t num_kept = 1;
  while (num_kept < weights.size() && mass < goal) mass += weights[num_kept++];

  std::vector<double> probabilities(scores.size());
  for (size_t i = 0; i < num_kept; ++i) probabilities[order[i]] = weights[i] / mass;
  return probabilities;
}

bool IsReferenceDraw(TokenId token, std::span<const float> logits, const DrawRequest& request) {
  if (token < 0 || token >= std::ssize(logits)) return false;
  const double uniform = ReferenceUniform(request);
  return std::ranges::any_of(std::vector{0.0F, -kWeightError, kWeightError}, [&](float error) {
    DrawRequest nudged = request;
    nudged.rules.min_p *= 1 + error;
    if (request.rules.top_p < 1) nudged.rules.top_p *= 1 + error;
    const std::vector<double> probabilities = ReferenceProbabilities(logits, nudged);
    const double below = std::accumulate(probabilities.begin(), probabilities.begin() + token, 0.0);
    return probabilities[token] > 0 && below - kWeightError <= uniform &&
           uniform < below + probabilities[token] + kWeightError;
  });
}

}  // namespace cistern
