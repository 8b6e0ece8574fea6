// Talks HTTP to the server under test, from one thread and never through a proxy.
#pragma once

#include <string>
#include <vector>

#include "common/status.h"
#include "scheduler/bench/reply_trace.h"
#include "scheduler/bench/workload.h"

namespace cistern {

struct BenchTarget {
  std::string base_url = "http://127.0.0.1:8000";  // With or without "/v1".
  std::string api_key;
  std::string ca_file;
  int timeout_seconds = 600;  // For one request.
};

// The first model that /v1/models lists.
absl::StatusOr<std::string> AskForModelName(const BenchTarget& target);

// Sends the next `num_requests`, each when it is due and fewer than `max_concurrency` are open. One
// that is due at a set time is timed from then, even if it has to wait for another to end.
std::vector<ReplyTrace> RunLoad(const BenchTarget& target, Workload& workload, int num_requests,
                                int max_concurrency);

}  // namespace cistern
