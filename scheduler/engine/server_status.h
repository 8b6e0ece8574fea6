#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "common/grammar.h"
#include "common/step.h"
#include "scheduler/core/block_counts.h"

namespace cistern {

enum class ServerState : uint8_t { kStarting, kServing, kRecovering, kAsleep, kDraining };

// "starting", "serving", "recovering", "asleep" or "draining".
std::string_view NameOf(ServerState state);

struct ServerStatus {
  ServerState state = ServerState::kStarting;
  Epoch epoch;
  uint64_t num_steps = 0;
  int num_requests_running = 0;  // Requests that have a sequence which holds blocks.
  int num_requests_waiting = 0;
  BlockCounts blocks;
  int64_t request_memory_total_bytes = 0;
  int64_t request_memory_used_bytes = 0;
  std::vector<WorkerState> workers;  // By rank, each as that worker reported it.
  GrammarState grammars;
};

// What a flush freed.
struct Flushed {
  int num_blocks = 0;
};

}  // namespace cistern
