#include "scheduler/plan/memory_parts.h"

#include <algorithm>
#include <ranges>
#include <string_view>
#include <vector>

#include "common/model/worker_memory.h"
#include "common/sampling_params.h"
#include "scheduler/api/grpc/grpc_memory.h"
#include "scheduler/api/http/http_memory.h"
#include "scheduler/core/scheduler.h"
#include "scheduler/engine/request/request_memory.h"
#include "scheduler/engine/request/validator.h"

namespace cistern {
namespace {

// Code, libraries, their heaps and the stacks of the fixed threads. docs/memory.md says how these
// were measured.
constexpr int64_t kSchedulerRuntimeBytes = 36 * kMiB;
constexpr int64_t kWorkerRuntimeBytes = 22 * kMiB;
constexpr int64_t kTlsRuntimeBytes = 2 * kMiB;
constexpr int64_t kBytesPerComputeThread = 128 * kKiB;

// For each rank of several on CPUs: Gloo's code and thread.
constexpr int64_t kGlooBytes = 2 * kMiB;

constexpr std::string_view kBooksHold = "slots, block tables and the prefix cache's index";
constexpr std::string_view kStepMessagesHold = "the largest steps and their replies";
constexpr std::string_view kRuntimeHolds = "code, libraries and stacks of each process";

// At one end of one connection, a step and its reply exist as a struct, as a message and on the
// wire, and the other step that is under way in one of those forms. A worker keeps a spent step
// until the next is decoded, by when that one has left the wire.
int64_t StepMessageBytes(const Capacity& capacity) {
  constexpr int64_t kNumCopies = 3 + (kMaxStepsUnderWay - 1);
  constexpr int64_t kChunkBytes = 512;
  // The last sequence to start may take the step over its budget by its own biases and stop tokens.
  const int64_t start_ids = int64_t{capacity.max_start_tokens()} +
                            BlocksFor(capacity.max_start_tokens()) + 2 * int64_t{kMaxLogitBiases} +
                            kMaxStopTokens;
  return kNumCopies * (capacity.max_num_seqs * kChunkBytes + start_ids * int64_t{sizeof(TokenId)} +
                       MaxLogprobsPerStep(capacity) * int64_t{sizeof(TokenLogprob)});
}

// One body on one of the intake's threads: first it is parsed, and then the draft is validated.
int64_t IntakeLaneBytes(int64_t body_bytes) {
  return Validator::WorkingBytes(body_bytes,
                                 std::max(HttpParseBytes(body_bytes), GrpcParseBytes(body_bytes)));
}

std::vector<MemoryPart> ArenaParts(const WorkerMemory& worker, const Capacity& capacity) {
  const bool cuda = capacity.device == DeviceKind::kCuda;
  std::vector<MemoryPart> parts = {
      {"weights", worker.weights, cuda ? "in 16 bits" : "packed, in the checkpoint's type"},
      {"kv_cache", worker.kv_cache, "the pool of blocks"},
      {"activations", worker.activations, "for the largest step"},
      {"logits_tile", worker.logits_tile, "the only logits that ever exist"},
      {"sampling_scratch", worker.sampling_scratch,
       cuda ? "working room for sampling, attention and cuBLAS"
            : "working room for the compute threads"},
  };
  if (capacity.num_ranks > 1) {
    parts.push_back({"collectives", worker.collectives, "what the ranks send each other"});
  }
  return parts;
}

MemoryAccount GpuAccount(const WorkerMemory& worker, const Capacity& capacity, const Gpu& gpu) {
  MemoryAccount account{.parts = ArenaParts(worker, capacity)};
  account.parts.push_back({"context", gpu.context_bytes, "the driver's own"});
  account.parts.push_back({"libraries", capacity.cuda.library_bytes,
                           capacity.num_ranks > 1 ? "cuBLAS, NCCL, kernels' code and graphs"
                                                  : "cuBLAS, kernels' code and graphs"});
  return account;
}

// What a worker holds on its host.
MemoryAccount WorkerAccount(const WorkerMemory& worker, const Capacity& capacity,
                            const std::optional<Gpu>& gpu) {
  MemoryAccount account;
  int64_t runtime_bytes = 0;
  if (gpu) {
    account.parts = {{"pinned", worker.pinned, "what the GPU copies from and to"}};
    runtime_bytes = gpu->resident_bytes + capacity.cuda.host_library_bytes;
  } else {
    account.parts = ArenaParts(worker, capacity);
    runtime_bytes = kWorkerRuntimeBytes + capacity.num_threads * kBytesPerComputeThread;
    if (capacity.num_ranks > 1) runtime_bytes += kGlooBytes;
  }
  account.parts.push_back({"books", worker.sequence_books, kBooksHold});
  account.parts.push_back({"step_messages", StepMessageBytes(capacity), kStepMessagesHold});
  account.parts.push_back({"runtime", runtime_bytes, kRuntimeHolds});
  return account;
}

MemoryAccount SchedulerAccount(const MemoryPlan& plan, int64_t tokenizer_bytes) {
  const Capacity& capacity = plan.capacity;
  const ServingLimits& limits = plan.limits;
  MemoryAccount account{
      .parts = {
          {"books", Scheduler::MemoryBytes(capacity), kBooksHold},
          {"step_messages", capacity.num_ranks * StepMessageBytes(capacity), kStepMessagesHold},
          {"request_memory", limits.body_memory_bytes() + limits.request_memory_bytes,
           "bodies, queued prompts and unread output"},
          {"fragmentation", RequestMemory::UntrimmedBytes(limits),
           "freed by requests, and not yet returned"},
          {"parsing", IntakeLaneBytes(limits.max_request_bytes) + IntakeLaneBytes(kSmallBodyBytes),
           "JSON trees, chat templates and tokenising"},
          {"http_connections", HttpMemoryBytes(limits), "all of them at their worst"},
          {"grpc_connections", GrpcMemoryBytes(limits), "likewise, with their calls"},
          {"tokenizer", tokenizer_bytes, "vocabulary and merges"},
          {"runtime", kSchedulerRuntimeBytes, kRuntimeHolds},
      }};
  if (limits.tls) {
    account.parts.push_back({"tls", kTlsRuntimeBytes + HttpTlsBytes(limits) + GrpcTlsBytes(limits),
                             "what it adds to every connection"});
  }
  return account;
}

// Adds each part to the one of its name. New ones go first, in their own order.
void Merge(const MemoryAccount& addend, MemoryAccount& sum) {
  for (const MemoryPart& part : std::views::reverse(addend.parts)) {
    const auto same = std::ranges::find(sum.parts, part.name, &MemoryPart::name);
    if (same == sum.parts.end()) {
      sum.parts.insert(sum.parts.begin(), part);
    } else {
      same->bytes += part.bytes;
    }
  }
}

}  // namespace

void CountMemory(std::span<const ModelLayout> shards, bool ranks_are_remote,
                 int64_t tokenizer_bytes, const std::optional<Gpu>& gpu, MemoryPlan& plan) {
  plan.host = SchedulerAccount(plan, tokenizer_bytes);
  for (const ModelLayout& shard : shards) {
    const WorkerMemory worker = WorkerMemoryFor(shard, plan.capacity);
    if (gpu) plan.devices.push_back(GpuAccount(worker, plan.capacity, *gpu));
    MemoryAccount on_host = WorkerAccount(worker, plan.capacity, gpu);
    if (gpu && gpu->shares_host_memory) {
      on_host.parts.push_back({"gpu", plan.devices.back().total_bytes(),
                               "the GPU's sum, as it has no memory of its own"});
    }
    ranks_are_remote ? plan.remote_hosts.push_back(on_host) : Merge(on_host, plan.host);
  }
}

}  // namespace cistern
