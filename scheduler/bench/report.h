#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "scheduler/bench/reply_trace.h"

namespace cistern {

// A run's figures. Only the duration counts the requests that failed.
struct BenchReport {
  struct Latency {
    std::string_view key;
    std::string_view label;
    std::vector<double> sorted_seconds;
  };

  static BenchReport Of(std::span<const ReplyTrace> traces);

  std::string AsTable() const;
  std::string AsJson() const;

  int num_completed = 0;
  int num_failed = 0;
  std::string first_failure;
  double seconds = 0;
  std::optional<int64_t> num_prompt_tokens = 0;  // Unset if the server did not always say.
  int64_t num_cached_tokens = 0;
  int64_t num_output_tokens = 0;  // Where the server did not say, one for each event.
  std::vector<Latency> latencies;
};

}  // namespace cistern
