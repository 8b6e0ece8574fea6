#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <string>

namespace cistern {

// Both ends included.
struct LengthRange {
  int least = 0;
  int most = 0;
};

struct WorkloadOptions {
  std::string model;
  bool chat = false;
  LengthRange input_tokens{256, 256};
  LengthRange output_tokens{64, 64};
  bool ignore_eos = true;
  std::optional<double> requests_per_second;  // If unset, each is due as soon as another ends.
  uint64_t seed = 0;
};

// An endless series of requests, the same for the same options. A prompt is random words that are a
// token each in the tokenizers of English, so no two share a prefix and no tokenizer is needed.
class Workload {
 public:
  struct Request {
    std::string body;
    std::optional<double> due_seconds;  // From the start, in a Poisson process.
  };

  explicit Workload(WorkloadOptions options);

  const char* path() const { return options_.chat ? "/v1/chat/completions" : "/v1/completions"; }
  Request Next();

 private:
  int Draw(LengthRange range);

  WorkloadOptions options_;
  std::mt19937_64 random_;
  std::mt19937_64 arrivals_;  // A separate generator, so that the rate does not change the prompts.
  double due_seconds_ = 0;
};

}  // namespace cistern
