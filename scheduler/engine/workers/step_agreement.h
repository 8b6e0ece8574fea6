#pragma once

#include <algorithm>
#include <span>

#include "common/step.h"

namespace cistern {

// Whether two ranks sampled the same tokens in a step. They must, as each feeds itself its own
// sample. Logprobs are not compared, since ranks on different processors may round them
// differently.
inline bool Agree(const StepResult& first, const StepResult& second) {
  if (first.step != second.step || first.chunks.size() != second.chunks.size() ||
      first.logprobs.size() != second.logprobs.size()) {
    return false;
  }
  size_t start = 0;
  for (size_t i = 0; i < first.chunks.size(); ++i) {
    const auto [finite, count] = first.chunks[i];
    if (finite != second.chunks[i].finite || count != second.chunks[i].num_logprobs) return false;
    if (static_cast<size_t>(count) > first.logprobs.size() - start) return false;
    if (finite && !std::ranges::equal(std::span(first.logprobs).subspan(start, count),
                                      std::span(second.logprobs).subspan(start, count), {},
                                      &TokenLogprob::token, &TokenLogprob::token)) {
      return false;
    }
    start += count;
  }
  return true;
}

}  // namespace cistern
