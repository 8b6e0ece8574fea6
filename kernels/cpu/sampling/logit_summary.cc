#include "kernels/cpu/sampling/logit_summary.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sampling/logit_summary.cc"
#include "hwy/foreach_target.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cistern::cpu::HWY_NAMESPACE {
namespace {

// The largest logit, or NaN if any is not finite.
float FiniteMax(std::span<const float> logits) {
  constexpr int kChains = 4;
  const int count = static_cast<int>(logits.size());
  Vec max = Splat(logits[0]);
  Vec poison = Splat(0);  // x - x has no bit set unless x is infinite or NaN.
  int i = 0;
  for (; i + (kChains * kLanes) <= count; i += kChains * kLanes) {
    Vec v[kChains];
    CISTERN_UNROLL for (int c = 0; c < kChains; ++c) {
      v[c] = Load(&logits[i + (c * kLanes)]);
      poison = hn::Or(poison, hn::Sub(v[c], v[c]));
    }
    max = hn::Max(max, hn::Max(hn::Max(v[0], v[1]), hn::Max(v[2], v[3])));
  }
  for (; i < count; i += kLanes) {
    const Vec v = LoadUpTo(count - i, &logits[i], logits[0]);
    poison = hn::Or(poison, hn::Sub(v, v));
    max = hn::Max(max, v);
  }
  return Largest(max) + Sum(poison);
}

float SumOfExps(std::span<const float> logits, float max) {
  const int count = static_cast<int>(logits.size());
  Vec sum = Splat(0);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) sum += Exp(Load(&logits[i]) - Splat(max));
  if (i < count) {
    sum +=
        Exp(LoadUpTo(count - i, &logits[i], -std::numeric_limits<float>::infinity()) - Splat(max));
  }
  return Sum(sum);
}

// The index of the first logit from `i` on that is over `threshold`, or the number of logits if
// none is.
int FindOver(std::span<const float> logits, int i, float threshold) {
  const int count = static_cast<int>(logits.size());
  for (; i + kLanes <= count; i += kLanes) {
    const intptr_t lane = hn::FindFirstTrue(Floats(), Load(&logits[i]) > Splat(threshold));
    if (lane >= 0) return i + static_cast<int>(lane);
  }
  while (i < count && logits[i] <= threshold) ++i;
  return i;
}

}  // namespace
}  // namespace cistern::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cistern::cpu {

HWY_EXPORT(FiniteMax);
HWY_EXPORT(SumOfExps);
HWY_EXPORT(FindOver);

LogitSummary LogitSummary::ForLaterSlice() const {
  LogitSummary later(max_top_);
  later.lowest_bar_ = BarToEnterTop();
  return later;
}

void LogitSummary::Add(TokenId first, std::span<const float> logits) {
  const float max = HWY_DYNAMIC_DISPATCH(FiniteMax)(logits);
  finite_ = finite_ && !std::isnan(max);
  if (!finite_) return;
  AddMass(max, HWY_DYNAMIC_DISPATCH(SumOfExps)(logits, max));
  for (int i = 0; max > BarToEnterTop(); ++i) {
    i = HWY_DYNAMIC_DISPATCH(FindOver)(logits, i, BarToEnterTop());
    if (i == std::ssize(logits)) break;
    EnterTop({.token = first + i, .logit = logits[i]});
  }
}

void LogitSummary::Merge(const LogitSummary& slice) {
  finite_ = finite_ && slice.finite_;
  if (!finite_) return;
  AddMass(slice.max_, slice.sum_);
  for (int i = 0; i < std::min(slice.num_top_, max_top_) && slice.top_[i].logit > BarToEnterTop();
       ++i) {
    EnterTop(slice.top_[i]);
  }
}

RowLogprobs LogitSummary::Logprobs(TokenId token, float logit) const {
  const double log_sum = finite_ ? std::log(sum_) : std::numeric_limits<double>::quiet_NaN();
  const auto logprob_of = [&](Entry entry) {
    const double logprob = (double{entry.logit} - max_) - log_sum;
    const double lowest = std::numeric_limits<float>::lowest();
    return TokenLogprob{.token = entry.token,
                        .logprob = static_cast<float>(std::max(logprob, lowest))};
  };
  RowLogprobs result = {.finite = finite_, .chosen = logprob_of({.token = token, .logit = logit})};
  for (int i = 0; i < max_top_; ++i) result.top[i] = logprob_of(top_[i]);
  return result;
}

void LogitSummary::AddMass(float max, double sum) {
  if (max > max_) {
    sum_ = (sum_ * std::exp(double{max_} - max)) + sum;
    max_ = max;
  } else {
    sum_ += sum * std::exp(double{max} - max_);
  }
}

float LogitSummary::BarToEnterTop() const {
  if (max_top_ == 0) return std::numeric_limits<float>::infinity();
  return num_top_ < max_top_ ? lowest_bar_ : top_[num_top_ - 1].logit;
}

// Equal logits arrive in order of id, so a new entry goes after the equal ones.
void LogitSummary::EnterTop(Entry entry) {
  num_top_ = std::min(num_top_ + 1, max_top_);
  int place = num_top_ - 1;
  for (; place > 0 && top_[place - 1].logit < entry.logit; --place) top_[place] = top_[place - 1];
  top_[place] = entry;
}

}  // namespace cistern::cpu
#endif
