#include "scheduler/engine/telemetry/metrics.h"

#include <absl/strings/ascii.h>
#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <initializer_list>

#include "common/os/system_limits.h"

namespace cistern {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;

constexpr std::array kStates = {ServerState::kStarting, ServerState::kServing,
                                ServerState::kRecovering, ServerState::kAsleep,
                                ServerState::kDraining};

// The value of --kv-cache-dtype that gives this format.
const char* FlagValueOf(KvFormat format) {
  switch (format) {
    case KvFormat::kBf16:
    case KvFormat::kF16:
      return "auto";
    case KvFormat::kF32:
      return "f32";
    case KvFormat::kInt8:
      return "int8";
    case KvFormat::kFp8:
      return "fp8";
  }
  std::abort();
}

// Registers metrics under the prefix, each labelled with the model as vLLM's are.
class Catalogue {
 public:
  explicit Catalogue(const MetricsOptions& options)
      : prefix_(options.prefix), labels_{{"model_name", options.model_name}} {}

  // A counter's series are made at once, so that a rate over its first increase is not lost.
  Family<Counter>& Counters(const char* name, const char* help, const char* label,
                            std::initializer_list<const char*> values) {
    Family<Counter>& family = Register(prometheus::BuildCounter(), name, help);
    for (const char* value : values) family.Add({{label, value}});
    return family;
  }
  Family<Gauge>& Gauges(const char* name, const char* help) {
    return Register(prometheus::BuildGauge(), name, help);
  }
  Counter& OneCounter(const char* name, const char* help) {
    return Register(prometheus::BuildCounter(), name, help).Add({});
  }
  Gauge& OneGauge(const char* name, const char* help) { return Gauges(name, help).Add({}); }

  // With buckets at 1, 2.5 and 5 times each power of ten from 10^first to 10^last.
  Histogram& Latency(const char* name, const char* help, int first, int last) {
    Histogram::BucketBoundaries bounds;
    for (int power = first; power <= last; ++power) {
      for (const char* step : {"1", "2.5", "5"}) {
        bounds.push_back(std::strtod(fmt::format("{}e{}", step, power).c_str(), nullptr));
      }
    }
    return Register(prometheus::BuildHistogram(), name, help).Add({}, bounds);
  }

  std::string Serialize() const {
    return prometheus::TextSerializer().Serialize(registry_.Collect());
  }

 private:
  template <typename T>
  Family<T>& Register(prometheus::detail::Builder<T> builder, const char* name, const char* help) {
    return builder.Name(prefix_ + name).Help(help).Labels(labels_).Register(registry_);
  }

  std::string prefix_;
  prometheus::Labels labels_;
  prometheus::Registry registry_;
};

const char* ReasonFor(const absl::Status& refusal) {
  switch (refusal.code()) {
    case absl::StatusCode::kResourceExhausted:
      return "overloaded";
    case absl::StatusCode::kOutOfRange:
      return "too_large";
    case absl::StatusCode::kUnavailable:
      return "unavailable";
    case absl::StatusCode::kDeadlineExceeded:
      return "timeout";
    case absl::StatusCode::kUnauthenticated:
    case absl::StatusCode::kPermissionDenied:
      return "unauthorized";
    default:
      return "invalid";
  }
}

const char* FailureOf(const absl::Status& ending) {
  if (absl::IsCancelled(ending)) return "cancelled";
  if (absl::IsInvalidArgument(ending)) return "invalid";
  return absl::IsDeadlineExceeded(ending) ? "stalled" : "error";
}

}  // namespace

struct Metrics::Series : Catalogue {
  using Catalogue::Catalogue;

  Family<Gauge>& server_state =
      Gauges("server_state", "1 for the server's state, 0 for the others.");
  std::array<Gauge*, kStates.size()> states{};  // In the order of kStates.

  Gauge& running = OneGauge("num_requests_running", "Requests that hold KV blocks.");
  Gauge& waiting = OneGauge("num_requests_waiting", "Accepted requests that hold no KV block.");
  Family<Counter>& successes = Counters(
      "request_success_total", "Requests that ran to an end, by how their last choice did.",
      "finished_reason", {"stop", "length", "abort"});
  Family<Counter>& failures =
      Counters("request_failure_total", "Accepted requests that did not run to an end.", "reason",
               {"cancelled", "stalled", "invalid", "error"});
  Family<Counter>& rejections =
      Counters("requests_rejected_total", "Requests that were not accepted.", "reason",
               {"invalid", "too_large", "overloaded", "unavailable", "timeout", "unauthorized"});

  Counter& prompt_tokens =
      OneCounter("prompt_tokens_total", "Prompt tokens, cached ones included.");
  Counter& generated_tokens = OneCounter("generation_tokens_total", "Tokens generated.");
  Counter& computed_tokens =
      OneCounter("computed_tokens_total", "Tokens run through the model, recomputation included.");
  Counter& steps = OneCounter("steps_total", "Steps sent to the workers.");
  Counter& preemptions = OneCounter("num_preemptions_total", "Sequences that lost their blocks.");
  Counter& cache_queries =
      OneCounter("prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache.");
  Counter& cache_hits = OneCounter("prefix_cache_hits_total", "Prompt tokens found there.");
  Counter& restarts = OneCounter("worker_restarts_total", "Times that the workers were restarted.");
  Counter& grammar_restarts =
      OneCounter("grammar_restarts_total", "Times that the grammar process was replaced.");
  Counter& late_masks = OneCounter("grammar_late_masks_total",
                                   "Masks that a step went on without, as they were late.");
  Gauge& grammar_requests =
      OneGauge("grammar_requests", "Requests that the grammar process says it holds.");
  Gauge& grammar_cache = OneGauge("grammar_cache_bytes", "Compiled grammars that it keeps.");

  Histogram& queue_time =
      Latency("request_queue_time_seconds", "From acceptance to the first step.", -3, 2);
  Histogram& first_token =
      Latency("time_to_first_token_seconds", "From acceptance to a choice's first token.", -3, 2);
  Histogram& next_token =
      Latency("inter_token_latency_seconds", "Between a choice's tokens.", -3, 1);
  Histogram& duration =
      Latency("e2e_request_latency_seconds", "From acceptance to the end.", -2, 3);
  Histogram& release =
      Latency("release_latency_seconds", "From FinishAndRelease to its acknowledgement.", -4, 0);

  Gauge& kv_usage = OneGauge("kv_cache_usage_perc", "Share of blocks in use or releasing, 0 to 1.");
  Family<Gauge>& blocks = Gauges("kv_blocks", "KV blocks in each state.");
  Gauge& free_blocks = blocks.Add({{"state", "free"}});
  Gauge& cached_blocks = blocks.Add({{"state", "cached"}});
  Gauge& used_blocks = blocks.Add({{"state", "in_use"}});
  Gauge& releasing_blocks = blocks.Add({{"state", "releasing"}});
  Family<Gauge>& worker_sequences =
      Gauges("worker_sequences", "Sequences that a rank says it holds.");
  Family<Gauge>& resident = Gauges("memory_resident_bytes", "Resident memory, from the kernel.");
  Gauge& scheduler_resident = resident.Add({{"process", "scheduler"}});
  std::atomic<int> grammar_pid = 0;
};

Metrics::Metrics(const MetricsOptions& options, const MemoryPlan& plan, Log& log)
    : series_(std::make_unique<Series>(options)),
      log_(log),
      workers_are_local_(options.workers_are_local) {
  for (size_t i = 0; i < kStates.size(); ++i) {
    series_->states[i] = &series_->server_state.Add({{"state", std::string(NameOf(kStates[i]))}});
  }
  // Every rank has its series from the first scrape, which can come before any rank has reported.
  SetWorkers(std::vector<WorkerState>(plan.capacity.num_ranks));
  series_->OneGauge("start_time_seconds", "When the server started, in Unix time.")
      .SetToCurrentTime();
  Family<Gauge>& planned = series_->Gauges("memory_planned_bytes", "The parts of the memory plan.");
  for (const MemoryPart& part : plan.host.parts) {
    planned.Add({{"part", std::string(part.name)}}).Set(static_cast<double>(part.bytes));
  }
  for (size_t rank = 0; rank < plan.devices.size(); ++rank) {
    for (const MemoryPart& part : plan.devices[rank].parts) {
      planned.Add({{"part", std::string(part.name)}, {"device", fmt::format("cuda:{}", rank)}})
          .Set(static_cast<double>(part.bytes));
    }
  }
  series_->Gauges("cache_config_info", "The KV pool's settings, as labels.")
      .Add({{"block_size", std::to_string(kBlockSize)},
            {"num_gpu_blocks", std::to_string(plan.capacity.num_blocks)},
            {"cache_dtype", FlagValueOf(plan.capacity.kv_format)},
            {"enable_prefix_caching", options.prefix_caching ? "True" : "False"}})
      .Set(1);
}

Metrics::~Metrics() = default;

bool Metrics::IsValidPrefix(std::string_view prefix) {
  const auto is_allowed = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == ':'; };
  return std::ranges::all_of(prefix, is_allowed) && !prefix.starts_with("__") &&
         (prefix.empty() || !absl::ascii_isdigit(prefix.front()));
}

void Metrics::CountRejection(const absl::Status& refusal) {
  series_->rejections.Add({{"reason", ReasonFor(refusal)}}).Increment();
  // The refusal's message may quote the request, so it stays out of the log.
  log_.Info("request refused", {{"reason", ReasonFor(refusal)}});
}

void Metrics::ObserveQueueTime(Seconds time) { series_->queue_time.Observe(time.count()); }

void Metrics::CountCacheLookup(int num_tokens, int num_hit_tokens) {
  series_->cache_queries.Increment(num_tokens);
  series_->cache_hits.Increment(num_hit_tokens);
}

void Metrics::CountPromptTokens(int num_tokens) { series_->prompt_tokens.Increment(num_tokens); }

void Metrics::CountFirstToken(Seconds since_accepted) {
  series_->generated_tokens.Increment();
  series_->first_token.Observe(since_accepted.count());
}

void Metrics::CountNextToken(Seconds since_previous) {
  series_->generated_tokens.Increment();
  series_->next_token.Observe(since_previous.count());
}

void Metrics::CountEnding(const RequestSummary& request, const absl::Status& ending) {
  std::string outcome(request.last_finish_reason);
  if (ending.ok()) {
    series_->successes.Add({{"finished_reason", outcome}}).Increment();
    series_->duration.Observe(request.duration.count());
  } else {
    outcome = FailureOf(ending);
    series_->failures.Add({{"reason", outcome}}).Increment();
  }
  log_.Info("request ended",
            {{"request_id", request.id},
             {"outcome", outcome},
             {"choices", int64_t{request.num_choices}},
             {"prompt_tokens", request.num_prompt_tokens},
             {"cached_tokens", request.num_cached_tokens},
             {"completion_tokens", request.num_generated_tokens},
             {"first_token_seconds", request.time_to_first_token.value_or(Seconds()).count()},
             {"seconds", request.duration.count()}});
}

void Metrics::CountStep() { series_->steps.Increment(); }

void Metrics::CountComputed(int num_tokens) { series_->computed_tokens.Increment(num_tokens); }

void Metrics::CountRestart() { series_->restarts.Increment(); }

void Metrics::CountGrammarRestart() { series_->grammar_restarts.Increment(); }

void Metrics::CountLateMasks(int num_masks) { series_->late_masks.Increment(num_masks); }

void Metrics::ObserveRelease(Seconds latency) { series_->release.Observe(latency.count()); }

void Metrics::SetStatus(const ServerStatus& status, uint64_t num_preemptions) {
  for (size_t i = 0; i < kStates.size(); ++i) {
    series_->states[i]->Set(status.state == kStates[i] ? 1 : 0);
  }
  const BlockCounts& blocks = status.blocks;
  series_->running.Set(status.num_requests_running);
  series_->waiting.Set(status.num_requests_waiting);
  series_->free_blocks.Set(blocks.free);
  series_->cached_blocks.Set(blocks.cached);
  series_->used_blocks.Set(blocks.in_use);
  series_->releasing_blocks.Set(blocks.releasing);
  series_->kv_usage.Set(static_cast<double>(blocks.in_use + blocks.releasing) / blocks.total());
  series_->grammar_requests.Set(status.grammars.num_requests);
  series_->grammar_cache.Set(static_cast<double>(status.grammars.cached_bytes));
  series_->grammar_pid = status.grammars.pid;
  series_->preemptions.Increment(static_cast<double>(num_preemptions) -
                                 series_->preemptions.Value());
}

void Metrics::SetWorkers(std::span<const WorkerState> workers) {
  for (size_t rank = 0; rank < workers.size(); ++rank) {
    const std::string name = std::to_string(rank);
    series_->worker_sequences.Add({{"rank", name}}).Set(workers[rank].num_sequences);
    if (!workers_are_local_) continue;
    series_->resident.Add({{"process", "worker" + name}})
        .Set(static_cast<double>(ResidentBytes(workers[rank].pid)));
  }
}

std::string Metrics::Scrape() const {
  series_->scheduler_resident.Set(static_cast<double>(ResidentBytes(getpid())));
  if (const int pid = series_->grammar_pid; pid != 0) {
    series_->resident.Add({{"process", "grammar"}}).Set(static_cast<double>(ResidentBytes(pid)));
  }
  return series_->Serialize();
}

}  // namespace cistern
