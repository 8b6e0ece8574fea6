#include "scheduler/plan/grammar_room.h"

#include <algorithm>
#include <tuple>

#include "common/grammars/memory.h"
#include "scheduler/plan/byte_size.h"

namespace cistern {
namespace {

// What a client can count on, whatever the pool's size.
auto PromisesOf(const MemoryPlan& plan) {
  const ServingLimits& limits = plan.limits;
  return std::tuple(plan.capacity.max_model_len, limits.max_request_bytes,
                    limits.request_memory_bytes, limits.max_http_connections,
                    limits.max_grpc_connections, limits.max_grpc_calls);
}

}  // namespace

absl::StatusOr<MemoryPlan> PlanRoomForGrammars(
    std::optional<int64_t> wanted_bytes, int vocab_size, int64_t machine_bytes,
    absl::FunctionRef<absl::StatusOr<MemoryPlan>(int64_t grammar_bytes)> plan_with) {
  const int64_t least = LeastGrammarProcessBytes(vocab_size);
  if (wanted_bytes) {
    if (*wanted_bytes == 0 || *wanted_bytes >= least) return plan_with(*wanted_bytes);
    return Invalid("--grammar-memory of {} is too small for {} tokens: give {}MiB or more, or 0",
                   FormatMiB(*wanted_bytes), vocab_size, CeilDiv(least, kMiB));
  }

  ASSIGN_OR_RETURN(MemoryPlan without, plan_with(0));
  // A plan that is too large for this machine anyway can only be meant for another.
  const bool is_for_another_machine = without.host.total_bytes() > machine_bytes;
  for (int64_t bytes = DefaultGrammarProcessBytes(vocab_size);;
       bytes = std::max(least, bytes * 3 / 4)) {
    absl::StatusOr<MemoryPlan> with = plan_with(bytes);
    const bool fits = with.ok() && PromisesOf(*with) == PromisesOf(without) &&
                      (is_for_another_machine || with->host.total_bytes() <= machine_bytes);
    // More than the least is not worth a quarter of the pool.
    if (fits &&
        (bytes == least || 4 * with->num_kv_cache_tokens() >= 3 * without.num_kv_cache_tokens())) {
      return with;
    }
    if (bytes == least) break;
  }
  without.notices.push_back(fmt::format(
      "the budget has no room for grammars, so schemas and tools are refused. For those, raise it, "
      "lower --max-model-len, or give --grammar-memory {}MiB",
      CeilDiv(least, kMiB)));
  return without;
}

}  // namespace cistern
