#pragma once

#include <cstdint>

#include "scheduler/engine/request/generation.h"

namespace cistern {

// The tokens that a request has used, over all of its choices.
struct Usage {
  // A prompt counts once, however many choices it has.
  void Add(const ValidRequest& request, int choice, const Finish& finish) {
    num_generated_tokens += finish.num_generated_tokens;
    if (choice % request.choices_per_prompt() != 0) return;
    num_prompt_tokens += finish.num_prompt_tokens;
    num_cached_tokens += finish.num_cached_tokens;
  }

  int64_t num_prompt_tokens = 0;
  int64_t num_cached_tokens = 0;
  int64_t num_generated_tokens = 0;
};

// For a whole reply that has ended OK.
inline Usage UsageOf(const Generation& generation) {
  Usage usage;
  for (int choice = 0; choice < generation.request().num_choices(); ++choice) {
    usage.Add(generation.request(), choice, *generation.output(choice).finish);
  }
  return usage;
}

}  // namespace cistern
