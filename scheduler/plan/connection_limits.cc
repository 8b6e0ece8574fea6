#include "scheduler/plan/connection_limits.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>

#include "scheduler/api/grpc/grpc_memory.h"
#include "scheduler/api/tcp.h"
#include "scheduler/plan/byte_size.h"

namespace cistern {
namespace {

// Descriptors that no client can take. The server needs them to start a worker and connect to it.
constexpr int64_t kReservedDescriptors = 64;
constexpr int64_t kDescriptorsPerRank = 8;

// Enough for a client and a probe on each port.
constexpr int64_t kMinConnections = 4;

// Sockets get this much even from a plan whose flags fill the cgroup, as that plan must still
// start.
constexpr int64_t kMinSocketBytes = 8 * kMiB;

int64_t PageTableBytes(int64_t cgroup_bytes) { return cgroup_bytes / 256; }

// How much of some resource one connection takes.
struct Cost {
  int64_t http = 0;
  int64_t grpc = 0;

  int64_t Of(const ServingLimits& limits) const {
    return http * limits.max_http_connections + grpc * limits.max_grpc_connections;
  }
};

// Divides `available` between the HTTP and gRPC ports in the ratio of their default limits. Each
// port may also take what the other does not need. Returns whether a limit was lowered.
bool CutToFit(int64_t available, const Cost& cost, ServingLimits& limits) {
  if (cost.Of(limits) <= available) return false;
  const auto cut = [](int& limit, int64_t most) {
    limit = static_cast<int>(std::min<int64_t>(limit, std::max(most, kMinConnections)));
  };
  const ServingLimits defaults;
  cut(limits.max_grpc_connections,
      std::max(available * defaults.max_grpc_connections / cost.Of(defaults),
               (available - cost.http * limits.max_http_connections) / cost.grpc));
  cut(limits.max_http_connections,
      (available - cost.grpc * limits.max_grpc_connections) / cost.http);
  return true;
}

void NoteCut(const std::string& cause, MemoryPlan& plan) {
  plan.notices.push_back(fmt::format("{}, so clients get only {} HTTP and {} gRPC connections",
                                     cause, plan.limits.max_http_connections,
                                     plan.limits.max_grpc_connections));
}

void FitDescriptors(int64_t max_open_files, MemoryPlan& plan) {
  const int64_t available =
      max_open_files - kReservedDescriptors - kDescriptorsPerRank * plan.capacity.num_ranks;
  if (!CutToFit(available, {.http = 1, .grpc = kGrpcConnectionDescriptors}, plan.limits)) return;
  NoteCut(fmt::format("the limit on open files (ulimit -Hn) is {}", max_open_files), plan);
}

void FitSocketBuffers(int64_t cgroup_bytes, MemoryPlan& plan) {
  constexpr Cost kNarrow{.http = kNarrowSocketBytes,
                         .grpc = kNarrowSocketBytes + kRelayKernelBytes};
  const int64_t available = std::max(
      kMinSocketBytes, cgroup_bytes - PageTableBytes(cgroup_bytes) - plan.host.total_bytes());
  // A sixteenth is kept for wide buffers, so that a server with few clients is not slowed.
  if (CutToFit(available - available / 16, kNarrow, plan.limits)) {
    NoteCut(fmt::format("the cgroup's limit leaves {} for socket buffers", FormatMiB(available)),
            plan);
  }
  const int64_t num_wide =
      (available - kNarrow.Of(plan.limits)) / (kWideSocketBytes - kNarrowSocketBytes);
  const int64_t on_each_port = std::max(num_wide / 2, num_wide - plan.limits.max_grpc_connections);
  plan.limits.max_wide_connections =
      static_cast<int>(std::min<int64_t>(on_each_port, plan.limits.max_wide_connections));
}

}  // namespace

int64_t BudgetWithin(int64_t cgroup_bytes) {
  return cgroup_bytes - std::min(cgroup_bytes / 8, 128 * kMiB) - PageTableBytes(cgroup_bytes);
}

void FitConnections(const Machine& machine, MemoryPlan& plan) {
  if (machine.max_open_files) FitDescriptors(*machine.max_open_files, plan);
  if (machine.cgroup_bytes) FitSocketBuffers(*machine.cgroup_bytes, plan);
}

}  // namespace cistern
