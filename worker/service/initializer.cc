#include "worker/service/initializer.h"

#include <sched.h>

#include <algorithm>
#include <chrono>

#include "common/model/memory/accounting_layout.h"
#include "common/model/memory/device_needs.h"
#include "common/model/memory/worker_memory.h"
#include "common/model/shard.h"
#include "common/os/allocator.h"
#include "common/os/system_limits.h"
#include "common/rpc/model_fingerprint.h"
#include "common/rpc/worker_address.h"
#include "common/rpc/worker_codec.h"
#include "worker/runtime/range_checks.h"

namespace cistern {
namespace {

constexpr int64_t kMaxTimeoutMs = 86'400'000;

// What a worker takes after this check, beside its buffers: stacks, steps' messages and sockets.
constexpr int64_t kLaterRuntimeBytes = 32 * kMiB;
constexpr int64_t kBytesPerByteOfPageTable = 256;

// A kernel that is short of memory kills a process rather than refuse it a page.
absl::Status CheckHostMemory(const ModelLayout& shard, const Capacity& capacity) {
  const WorkerMemory memory = WorkerMemoryFor(shard, capacity);
  const int64_t buffers =
      memory.total() - (NeedsOf(capacity.device).ArenaIsOnHost() ? 0 : memory.arena());
  const int64_t bytes = buffers + buffers / kBytesPerByteOfPageTable + kLaterRuntimeBytes +
                        MaskMessageBytes(capacity, shard.spec.vocab_size);
  const int64_t headroom_bytes = ReadHeadroomBytes("/").value_or(bytes);
  if (bytes <= headroom_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      fmt::format("its rank takes {} MiB, and its host has {} MiB left: lower --kv-cache-tokens",
                  CeilDiv(bytes, kMiB), headroom_bytes / kMiB));
}

// Finds most wrong models before anything is loaded.
absl::StatusOr<ModelLayout> InspectExpectedModel(const std::filesystem::path& dir,
                                                 uint64_t expected_fingerprint) {
  ASSIGN_OR_RETURN(ModelLayout model, InspectModel(dir));
  ASSIGN_OR_RETURN(const uint64_t fingerprint, FingerprintOf(dir, model));
  if (fingerprint == expected_fingerprint) return model;
  return absl::DataLossError(fmt::format(
      "{} is not the model that the scheduler has: its config.json or its weights differ",
      dir.string()));
}

// Gloo's thread spins for a lock that the thread which woke it still holds, so on a busy host it
// must not preempt that one. Threads inherit this policy from the one that starts them.
void StartThreadsThatDoNotPreempt() {
  const sched_param none{};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &none);
}

}  // namespace

absl::Status Initializer::Run(const worker::v1::InitializeRequest& request,
                              worker::v1::InitializeResponse& response) {
  if (request.protocol_version() != kWorkerProtocolVersion) {
    return absl::UnimplementedError(fmt::format(
        "the worker speaks protocol {} and the scheduler {}; run both from the same release",
        kWorkerProtocolVersion, request.protocol_version()));
  }
  ASSIGN_OR_RETURN(const Load load, LoadFor(request));
  const Epoch epoch(request.epoch());

  if (load.capacity.device == DeviceKind::kCpu && load.capacity.num_ranks > 1) {
    StartThreadsThatDoNotPreempt();
  }

  const std::scoped_lock lock(mutex_);
  Source source = held_ ? held_->source : Source();
  // The worker will refuse an old epoch, and such a call must not make it unload its model.
  const bool must_load = epoch > worker_.epoch() && !CanKeep(load, request);
  if (must_load) {
    ASSIGN_OR_RETURN(source, MakeRoomFor(load, FoldersFor(request)));
  }
  const std::chrono::milliseconds timeout(
      std::clamp<int64_t>(request.timeout_ms(), 1, kMaxTimeoutMs));
  ASSIGN_OR_RETURN(
      *response.mutable_offer(),
      worker_.Initialize(
          epoch, source.dir, load.capacity,
          {.rank = load.rank, .host = CollectiveHost(request.host()), .timeout = timeout}));
  if (must_load && !AreSameFiles(source.files_stamp, StampOfFiles(source.dir))) {
    // The digest tells the scheduler which weights were read, but not which config.json.
    source.files_stamp = kNoStamp;
    RETURN_IF_ERROR(InspectExpectedModel(source.dir, load.fingerprint).status());
  }
  held_ = {load, source};
  ToProto(worker_.weight_digest(), *response.mutable_digest());
  response.set_files_stamp(source.files_stamp);
  return absl::OkStatus();
}

// The folders that may hold the model, in the order to try them.
std::vector<std::filesystem::path> Initializer::FoldersFor(
    const worker::v1::InitializeRequest& request) const {
  if (!options_.model_dir.empty()) return {options_.model_dir};
  const std::string& fallback = request.fallback_model_dir();
  if (fallback.empty() || fallback == request.model_dir()) return {request.model_dir()};
  return {request.model_dir(), fallback};
}

// A scheduler that recovers wants the weights that it had. A new one wants what the files hold now.
bool Initializer::CanKeep(const Load& load, const worker::v1::InitializeRequest& request) const {
  if (!held_ || held_->load != load) return false;
  if (request.has_expected_digest()) {
    WeightDigest expected;
    FromProto(request.expected_digest(), expected);
    return expected == worker_.weight_digest();
  }
  const std::vector<std::filesystem::path> folders = FoldersFor(request);
  return std::ranges::count(folders, held_->source.dir) > 0 &&
         AreSameFiles(held_->source.files_stamp, StampOfFiles(held_->source.dir));
}

absl::StatusOr<Initializer::Load> Initializer::LoadFor(
    const worker::v1::InitializeRequest& request) {
  Load load{.fingerprint = request.model_fingerprint(), .rank = request.rank()};
  RETURN_IF_ERROR(FromProto(request.capacity(), load.capacity));
  if (request.choose_threads()) load.capacity.num_threads = CountCpus();
  RETURN_IF_ERROR(CheckCapacity(load.capacity));
  if (load.rank < 0 || load.rank >= load.capacity.num_ranks) {
    return Invalid("there is no rank {} of {}", load.rank, load.capacity.num_ranks);
  }
  return load;
}

// Takes the first folder that has the model. If none has, the error is the first one's.
absl::StatusOr<Initializer::Source> Initializer::MakeRoomFor(
    const Load& load, const std::vector<std::filesystem::path>& folders) {
  absl::Status failure;
  for (const std::filesystem::path& dir : folders) {
    Source source = {dir, StampOfFiles(dir)};
    const absl::StatusOr<ModelLayout> model = InspectExpectedModel(dir, load.fingerprint);
    failure.Update(model.status());
    if (!model.ok()) continue;

    ASSIGN_OR_RETURN(const ModelLayout shard, ShardOf(*model, load.rank, load.capacity.num_ranks));
    worker_.Unload();
    held_.reset();
    ReturnFreeHeap();
    // On a Unix socket the host is the scheduler's, which has checked its memory already.
    if (!IsUnixAddress(options_.address)) RETURN_IF_ERROR(CheckHostMemory(shard, load.capacity));
    return source;
  }
  return failure;
}

std::string Initializer::CollectiveHost(const std::string& host_as_called) const {
  if (!options_.collective_host.empty()) return options_.collective_host;
  const std::string host = HostOf(options_.address).value_or("127.0.0.1");
  return host == "0.0.0.0" || host == "::" ? host_as_called : host;
}

}  // namespace cistern
