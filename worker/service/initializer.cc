#include "worker/service/initializer.h"

#include <sched.h>

#include <algorithm>
#include <chrono>

#include "common/allocator.h"
#include "common/model/shard.h"
#include "common/model/worker_memory.h"
#include "common/rpc/model_fingerprint.h"
#include "common/rpc/worker_address.h"
#include "common/rpc/worker_codec.h"
#include "common/system_limits.h"
#include "worker/runtime/range_checks.h"

namespace cistern {
namespace {

constexpr int64_t kMaxTimeoutMs = 86'400'000;

// What a worker takes after this check, beside its buffers: stacks, steps' messages and sockets.
constexpr int64_t kLaterRuntimeBytes = 32 * kMiB;
constexpr int64_t kBytesPerByteOfPageTable = 256;

// A kernel that is short of memory kills a process rather than refuse it a page.
absl::Status CheckHostHasRoom(const ModelLayout& shard, const Capacity& capacity) {
  const WorkerMemory memory = WorkerMemoryFor(shard, capacity);
  const int64_t buffers =
      memory.total() - (capacity.device == DeviceKind::kCpu ? 0 : memory.arena());
  const int64_t bytes = buffers + buffers / kBytesPerByteOfPageTable + kLaterRuntimeBytes;
  const int64_t headroom_bytes = ReadHeadroomBytes("/").value_or(bytes);
  if (bytes <= headroom_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      fmt::format("its rank takes {} MiB, and its host has {} MiB left: lower --kv-cache-tokens",
                  CeilDiv(bytes, kMiB), headroom_bytes / kMiB));
}

// Gloo's thread spins for a lock that the thread which woke it still holds, so on a busy host it
// must not preempt that one. Threads inherit this policy from the one that starts them.
void StartThreadsThatDoNotPreempt() {
  const sched_param none{};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &none);
}

}  // namespace

absl::StatusOr<std::string> Initializer::Run(const worker::v1::InitializeRequest& request) {
  if (request.protocol_version() != kWorkerProtocolVersion) {
    return absl::FailedPreconditionError(fmt::format(
        "the worker speaks protocol {} and the scheduler {}; run both from the same release",
        kWorkerProtocolVersion, request.protocol_version()));
  }
  ASSIGN_OR_RETURN(const Load load, LoadFor(request));
  const Epoch epoch(request.epoch());

  if (load.capacity.device == DeviceKind::kCpu && load.capacity.num_ranks > 1) {
    StartThreadsThatDoNotPreempt();
  }

  const std::scoped_lock lock(mutex_);
  // The worker refuses an old epoch, which must not cost it its model.
  if (load != held_ && epoch > worker_.epoch()) RETURN_IF_ERROR(MakeRoomFor(load));
  const std::chrono::milliseconds timeout(
      std::clamp<int64_t>(request.timeout_ms(), 1, kMaxTimeoutMs));
  ASSIGN_OR_RETURN(std::string offer, worker_.Initialize(epoch, load.dir, load.capacity,
                                                         {.rank = load.rank,
                                                          .host = CollectiveHost(request.host()),
                                                          .timeout = timeout}));
  held_ = load;
  return offer;
}

absl::StatusOr<Initializer::Load> Initializer::LoadFor(
    const worker::v1::InitializeRequest& request) const {
  Load load{.dir = options_.model_dir.empty() ? request.model_dir() : options_.model_dir,
            .fingerprint = request.model_fingerprint(),
            .rank = request.rank()};
  RETURN_IF_ERROR(FromProto(request.capacity(), load.capacity));
  if (request.choose_threads()) load.capacity.num_threads = CountCpus();
  RETURN_IF_ERROR(CheckCapacity(load.capacity));
  if (load.rank < 0 || load.rank >= load.capacity.num_ranks) {
    return Invalid("there is no rank {} of {}", load.rank, load.capacity.num_ranks);
  }
  return load;
}

absl::Status Initializer::MakeRoomFor(const Load& load) {
  ASSIGN_OR_RETURN(const ModelLayout model, InspectModel(load.dir));
  ASSIGN_OR_RETURN(const uint64_t fingerprint, FingerprintOf(load.dir, model));
  if (fingerprint != load.fingerprint) {
    return absl::FailedPreconditionError(fmt::format(
        "{} is not the model that the scheduler has: its config.json or its weights differ",
        load.dir.string()));
  }
  ASSIGN_OR_RETURN(const ModelLayout shard, ShardOf(model, load.rank, load.capacity.num_ranks));
  worker_.Unload();
  held_.reset();
  ReturnFreeHeap();
  // A scheduler has checked its own host.
  return IsUnixAddress(options_.address) ? absl::OkStatus()
                                         : CheckHostHasRoom(shard, load.capacity);
}

std::string Initializer::CollectiveHost(const std::string& host_as_called) const {
  if (!options_.collective_host.empty()) return options_.collective_host;
  const std::string host = HostOf(options_.address).value_or("127.0.0.1");
  return host == "0.0.0.0" || host == "::" ? host_as_called : host;
}

}  // namespace cistern
