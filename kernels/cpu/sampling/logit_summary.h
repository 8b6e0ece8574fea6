#pragma once

#include <array>
#include <limits>
#include <span>

#include "kernels/views.h"

namespace cistern::cpu {

// A row of logits is always summed in slices of this many, which fixes the bits of its logprobs.
inline constexpr int kSliceTokens = 2048;

// All that logprobs need to know about a row of logits, or about the slices of it seen so far.
class LogitSummary {
 public:
  explicit LogitSummary(int num_top) : max_top_(num_top) {}

  // An empty summary for a later slice, whose top list skips logits too small to enter this
  // summary's.
  LogitSummary ForLaterSlice() const;

  // Adds the next slice, whose first token is `first`.
  void Add(TokenId first, std::span<const float> logits);

  // Merges a summary of the slices that come next. For a single slice, the result is the same as
  // Add's.
  void Merge(const LogitSummary& slice);

  bool finite() const { return finite_; }

  // Needs finite logits, and a summary of at least one top token.
  TokenId likeliest() const { return top_[0].token; }

  // The result for a row in which `token` has the logit given. If the logits are not finite, its
  // logprobs are NaN.
  RowLogprobs Logprobs(TokenId token, float logit) const;

 private:
  struct Entry {
    TokenId token = 0;
    float logit = 0;
  };

  void AddMass(float max, double sum);
  float BarToEnterTop() const;
  void EnterTop(Entry entry);

  double sum_ = 0;  // Of e^(logit - max_).
  float max_ = -std::numeric_limits<float>::infinity();
  float lowest_bar_ = -std::numeric_limits<float>::infinity();
  bool finite_ = true;
  int max_top_;
  int num_top_ = 0;
  std::array<Entry, kMaxTopLogprobs> top_;  // Best first.
};

}  // namespace cistern::cpu
