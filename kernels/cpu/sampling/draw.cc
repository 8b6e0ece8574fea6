// top_k and top_p each keep the tokens whose score is over some threshold. Bisection finds it in at
// most 32 vectorised passes, so nothing is sorted, whatever the shape of the distribution.
#include "kernels/cpu/sampling/draw.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <numeric>

#include "kernels/cpu/indexing.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sampling/draw.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Numbers the floats consecutively, in order of value.
int64_t OrdinalOf(float value) {
  const auto bits = std::bit_cast<int32_t>(value);
  return bits >= 0 ? bits : int64_t{std::numeric_limits<int32_t>::min()} - bits;
}

float FloatAt(int64_t ordinal) {
  const auto magnitude = std::bit_cast<float>(static_cast<int32_t>(std::abs(ordinal)));
  return ordinal >= 0 ? magnitude : -magnitude;
}

// The size of a set of tokens.
struct Extent {
  double count = 0;
  double mass = 0;
};

// The tokens that may yet be drawn, each with a weight in proportion to its probability.
class Candidates {
 public:
  explicit Candidates(const DrawBuffers& buffers)
      : scores_(buffers.scores.data()),
        weights_(buffers.weights.data()),
        run_maxima_(buffers.run_maxima.data()),
        num_runs_(static_cast<int>(buffers.scores.size() / kRunTokens)) {
    for (int run = 0; run < num_runs_; ++run) {
      const float* scores = RowOf(scores_, run, kRunTokens);
      Vec max = Load(scores);
      for (int i = kLanes; i < kRunTokens; i += kLanes) max = hn::Max(max, Load(scores + i));
      run_maxima_[run] = Largest(max);
      max_ = std::max(max_, run_maxima_[run]);
    }
  }

  TokenId Best() const {
    const auto run = std::find(run_maxima_, run_maxima_ + num_runs_, max_) - run_maxima_;
    const float* scores = RowOf(scores_, run, kRunTokens);
    return static_cast<TokenId>(std::find(scores, scores + kRunTokens, max_) - scores_);
  }

  // Gives the best token a weight of 1, and none to those that would get under `min_p`.
  void Weigh(float temperature, float min_p) {
    const Vec max = Splat(max_);
    const Vec scale = Splat(1 / std::min(temperature, std::numeric_limits<float>::max()));
    const int num_tokens = num_runs_ * kRunTokens;
    for (int i = 0; i < num_tokens; i += kLanes) {
      const Vec weight = Exp((Load(scores_ + i) - max) * scale);
      Store(hn::IfThenZeroElse(weight < Splat(min_p), weight), weights_ + i);
    }
  }

  double Mass() const { return Measure(floor_).mass; }

  // Keeps the fewest of the best tokens whose `measure` reaches `goal`, which is over zero.
  void KeepBest(double Extent::* measure, double goal) {
    // Scores from `low` up reach the goal, and those from `high` up do not.
    int64_t low = OrdinalOf(floor_);
    int64_t high = OrdinalOf(max_) + 1;
    Extent from_low = {.count = kInfinity};
    Extent from_high;
    while (high - low > 1 && from_low.count - from_high.count > 1) {
      const int64_t middle = std::midpoint(low, high);
      const Extent extent = Measure(FloatAt(middle));
      if (extent.*measure >= goal) {
        low = middle;
        from_low = extent;
      } else {
        high = middle;
        from_high = extent;
      }
    }
    // What lies between is one token, or several equal ones, of which the first stay.
    floor_ = FloatAt(low);
    const float ceiling = FloatAt(high);
    Extent kept = from_high;
    for (int run = 0; run < num_runs_; ++run) {
      if (run_maxima_[run] < floor_) continue;
      for (int first = run * kRunTokens; first < (run + 1) * kRunTokens; first += kLanes) {
        const Vec scores = Load(scores_ + first);
        const auto between = hn::And(scores >= Splat(floor_), scores < Splat(ceiling));
        if (hn::AllFalse(Floats(), between)) continue;
        for (int i = first; i < first + kLanes; ++i) {
          if (scores_[i] < floor_ || scores_[i] >= ceiling) continue;
          if (kept.*measure >= goal) weights_[i] = 0;
          kept = {.count = kept.count + 1, .mass = kept.mass + weights_[i]};
        }
      }
    }
  }

  TokenId Pick(double uniform) const {
    // If rounding leaves `rest` above zero, the last token with any weight is taken.
    double rest = uniform * Mass();
    int chosen_run = 0;
    for (int run = 0; run < num_runs_; ++run) {
      const double mass = MeasureRun(run, floor_).mass;
      if (mass == 0) continue;
      chosen_run = run;
      if (rest < mass) break;
      rest -= mass;
    }
    TokenId chosen = 0;
    for (TokenId i = chosen_run * kRunTokens; i < (chosen_run + 1) * kRunTokens; ++i) {
      if (scores_[i] < floor_ || weights_[i] == 0) continue;
      chosen = i;
      if (rest < weights_[i]) break;
      rest -= weights_[i];
    }
    return chosen;
  }

 private:
  // These measure the tokens whose score is at least `threshold`.
  HWY_INLINE Extent MeasureRun(int run, float threshold) const {
    if (run_maxima_[run] < threshold) return {};
    const float* scores = RowOf(scores_, run, kRunTokens);
    const float* weights = RowOf(weights_, run, kRunTokens);
    Vec count = Splat(0);
    Vec mass = Splat(0);
    CISTERN_UNROLL for (int i = 0; i < kRunTokens; i += kLanes) {
      const auto included = Load(scores + i) >= Splat(threshold);
      count += hn::IfThenElseZero(included, Splat(1));
      mass += hn::IfThenElseZero(included, Load(weights + i));
    }
    return {.count = Sum(count), .mass = Sum(mass)};
  }

  Extent Measure(float threshold) const {
    Extent total;
    for (int run = 0; run < num_runs_; ++run) {
      const Extent extent = MeasureRun(run, threshold);
      total = {.count = total.count + extent.count, .mass = total.mass + extent.mass};
    }
    return total;
  }

  const float* scores_;
  float* weights_;
  float* run_maxima_;
  int num_runs_;
  float max_ = -kInfinity;
  float floor_ = -kInfinity;  // Tokens that score less are excluded, whatever their weight.
};

TokenId Draw(const DrawBuffers& buffers, const SamplingRules& rules, double uniform) {
  Candidates candidates(buffers);
  if (rules.temperature < kMinTemperature || rules.top_k == 1 || rules.top_p <= 0) {
    return candidates.Best();
  }
  candidates.Weigh(rules.temperature, rules.min_p);
  if (rules.top_k > 0 && rules.top_k < std::ssize(buffers.scores)) {
    candidates.KeepBest(&Extent::count, rules.top_k);
  }
  if (rules.top_p < 1) candidates.KeepBest(&Extent::mass, rules.top_p * candidates.Mass());
  return candidates.Pick(uniform);
}

}  // namespace
}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cistern::cpu {

HWY_EXPORT(Draw);

TokenId Draw(const DrawBuffers& buffers, const SamplingRules& rules, double uniform) {
  return HWY_DYNAMIC_DISPATCH(Draw)(buffers, rules, uniform);
}

}  // namespace cistern::cpu
#endif
