#include "scheduler/plan/memory_parts.h"

#include <algorithm>
#include <ranges>
#include <string_view>
#include <vector>

#include "common/grammars/memory.h"
#include "common/model/memory/accounting_layout.h"
#include "common/model/memory/worker_memory.h"
#include "common/sampling_params.h"
#include "scheduler/api/grpc/grpc_memory.h"
#include "scheduler/api/http/http_memory.h"
#include "scheduler/core/scheduler.h"
#include "scheduler/engine/request/request_memory.h"
#include "scheduler/engine/request/validator.h"
#include "scheduler/plan/weight_formats.h"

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

constexpr std::string_view kAccountingHolds = "slots, block tables and the prefix cache's index";
constexpr std::string_view kStepMessagesHold = "the largest steps and their replies";
constexpr std::string_view kRuntimeHolds = "code, libraries and stacks of each process";

// The memory for messages at one end of the connection to one worker. A step and its reply exist in
// three forms: a struct, a protobuf message and bytes on the wire. The other step in flight exists
// in one of those forms. A worker also keeps a finished step until it has decoded the next, but by
// then the next step's wire bytes are freed.
int64_t StepMessageBytes(const Capacity& capacity, int vocab_size) {
  constexpr int64_t kNumCopies = 3 + (kMaxStepsUnderWay - 1);
  constexpr int64_t kChunkBytes = 512;
  // The last sequence to start may take the step over its budget by its own biases and stop tokens.
  const int64_t start_ids = int64_t{capacity.max_start_tokens()} +
                            BlocksFor(capacity.max_start_tokens()) + 2 * int64_t{kMaxLogitBiases} +
                            kMaxStopTokens;
  return kNumCopies * (capacity.max_num_seqs * kChunkBytes + start_ids * int64_t{sizeof(TokenId)} +
                       MaxLogprobsPerStep(capacity) * int64_t{sizeof(TokenLogprob)}) +
         MaskMessageBytes(capacity, vocab_size);
}

// What one of the intake's threads needs to parse a request body and then validate the draft.
int64_t IntakeThreadBytes(int64_t body_bytes) {
  return Validator::WorkingBytes(body_bytes,
                                 std::max(HttpParseBytes(body_bytes), GrpcParseBytes(body_bytes)));
}

// The descriptions of two parts depend on the device.
MemoryAccount ArenaAccount(const WorkerMemory& worker, const Capacity& capacity,
                           std::string_view weights_hold, std::string_view scratch_holds) {
  MemoryAccount account{.parts = {
                            {"weights", worker.weights, weights_hold},
                            {"kv_cache", worker.kv_cache, "the pool of blocks"},
                            {"activations", worker.activations, "for the largest step"},
                            {"logits_tile", worker.logits_tile, "the only logits that ever exist"},
                            {"sampling_scratch", worker.sampling_scratch, scratch_holds},
                        }};
  if (capacity.num_ranks > 1) {
    account.parts.push_back({"collectives", worker.collectives, "what the ranks send each other"});
  }
  return account;
}

// Adds what a worker holds on its host whatever its device.
void AddHostParts(const WorkerMemory& worker, int64_t message_bytes, int64_t runtime_bytes,
                  MemoryAccount& host) {
  host.parts.push_back({"books", worker.accounting, kAccountingHolds});
  host.parts.push_back({"step_messages", message_bytes, kStepMessagesHold});
  host.parts.push_back({"runtime", runtime_bytes, kRuntimeHolds});
}

struct WorkerAccounts {
  MemoryAccount host;
  std::optional<MemoryAccount> device;
};

WorkerAccounts CpuWorkerAccounts(const ModelLayout& shard, const Capacity& capacity,
                                 int64_t message_bytes) {
  const WorkerMemory worker = WorkerMemoryFor(shard, capacity);
  MemoryAccount host = ArenaAccount(worker, capacity, DescribeWeights(shard, capacity),
                                    "working room for the compute threads");
  int64_t runtime_bytes = kWorkerRuntimeBytes + capacity.num_threads * kBytesPerComputeThread;
  if (capacity.num_ranks > 1) runtime_bytes += kGlooBytes;
  AddHostParts(worker, message_bytes, runtime_bytes, host);
  return {.host = host};
}

WorkerAccounts GpuWorkerAccounts(const ModelLayout& shard, const Capacity& capacity,
                                 int64_t message_bytes, const Gpu& gpu) {
  const WorkerMemory worker = WorkerMemoryFor(shard, capacity);
  MemoryAccount device = ArenaAccount(worker, capacity, DescribeWeights(shard, capacity),
                                      "working room for sampling, attention and cuBLAS");
  device.parts.push_back({"context", gpu.context_bytes, "the driver's own"});
  device.parts.push_back({"libraries", capacity.cuda.library_bytes,
                          capacity.num_ranks > 1 ? "cuBLAS, NCCL, kernels' code and graphs"
                                                 : "cuBLAS, kernels' code and graphs"});

  MemoryAccount host{.parts = {{"pinned", worker.pinned, "what the GPU copies from and to"}}};
  AddHostParts(worker, message_bytes, gpu.resident_bytes + capacity.cuda.host_library_bytes, host);
  if (gpu.shares_host_memory) {
    host.parts.push_back(
        {"gpu", device.total_bytes(), "the GPU's sum, as it has no memory of its own"});
  }
  return {.host = host, .device = device};
}

MemoryAccount SchedulerAccount(const MemoryPlan& plan, int64_t tokenizer_bytes, int vocab_size) {
  const Capacity& capacity = plan.capacity;
  const ServingLimits& limits = plan.limits;
  MemoryAccount account{
      .parts = {
          {"books", Scheduler::MemoryBytes(capacity), kAccountingHolds},
          {"step_messages", capacity.num_ranks * StepMessageBytes(capacity, vocab_size),
           kStepMessagesHold},
          {"request_memory", limits.body_memory_bytes() + limits.request_memory_bytes,
           "bodies, queued prompts and unread output"},
          {"fragmentation", RequestMemory::UntrimmedBytes(limits),
           "freed by requests, and not yet returned"},
          {"parsing",
           IntakeThreadBytes(limits.max_request_bytes) + IntakeThreadBytes(kSmallBodyBytes),
           "JSON trees, chat templates and tokenising"},
          {"http_connections", HttpMemoryBytes(limits), "all of them at their worst"},
          {"grpc_connections", GrpcMemoryBytes(limits), "likewise, with their calls"},
          {"tokenizer", tokenizer_bytes, "vocabulary and merges"},
          {"runtime", kSchedulerRuntimeBytes, kRuntimeHolds},
      }};
  if (limits.grammar_process_bytes > 0) {
    account.parts.push_back({"grammars",
                             limits.grammar_process_bytes + GrammarClientBytes(vocab_size),
                             "the process that enforces schemas and tools"});
  }
  if (limits.tls) {
    account.parts.push_back({"tls", kTlsRuntimeBytes + HttpTlsBytes(limits) + GrpcTlsBytes(limits),
                             "what it adds to every connection"});
  }
  return account;
}

// Adds each part of `addend` to the part of `sum` with the same name. Parts that `sum` lacks are
// inserted at its front, in their original order.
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
  const int vocab_size = shards.front().spec.vocab_size;
  const int64_t message_bytes = StepMessageBytes(plan.capacity, vocab_size);
  plan.host = SchedulerAccount(plan, tokenizer_bytes, vocab_size);
  for (const ModelLayout& shard : shards) {
    const auto [host, device] = gpu ? GpuWorkerAccounts(shard, plan.capacity, message_bytes, *gpu)
                                    : CpuWorkerAccounts(shard, plan.capacity, message_bytes);
    if (device) plan.devices.push_back(*device);
    ranks_are_remote ? plan.remote_hosts.push_back(host) : Merge(host, plan.host);
  }
}

}  // namespace cistern
