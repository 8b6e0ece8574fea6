#pragma once

#include <algorithm>
#include <utility>

#include "common/token_mask.h"

namespace cistern {

// The mask for a constrained sequence's next token, and whether a step may be sent before it has
// come. Usually it may, and the mask is made while the model runs. But the whole step waits for a
// slow one. So for its first token, and for a while after a slow mask, a sequence is computed only
// with its mask in hand. That while doubles each time, so a long reply holds up few steps.
class MaskWait {
 public:
  const TokenMask& mask() const { return mask_; }
  void SetMask(TokenMask mask) { mask_ = std::move(mask); }

  bool needs_mask_first() const { return num_wary_tokens_ > 0; }

  void CountSlowMask() {
    if (!needs_mask_first()) wary_span_ = std::min(2 * wary_span_, kMaxWarySpan);
    num_wary_tokens_ = wary_span_;
  }
  void CountPlannedToken() { num_wary_tokens_ = std::max(0, num_wary_tokens_ - 1); }

 private:
  static constexpr int kMaxWarySpan = 4096;

  TokenMask mask_;
  int num_wary_tokens_ = 1;
  int wary_span_ = 2;
};

}  // namespace cistern
