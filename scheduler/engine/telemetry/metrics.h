#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "common/memory_plan.h"
#include "common/status.h"
#include "common/step.h"
#include "scheduler/engine/server_status.h"
#include "scheduler/engine/telemetry/log.h"

namespace cistern {

using Seconds = std::chrono::duration<double>;

// What is recorded of a request when it ends. None of its text is.
struct RequestSummary {
  std::string_view id;
  int num_choices = 0;
  int64_t num_prompt_tokens = 0;
  int64_t num_cached_tokens = 0;
  int64_t num_generated_tokens = 0;
  std::string_view last_finish_reason;
  std::optional<Seconds> time_to_first_token;
  Seconds duration{};
};

struct MetricsOptions {
  std::string prefix = "cistern_";
  std::string model_name;
  bool prefix_caching = true;
  bool workers_are_local = true;
};

// What the server reports of its work: Prometheus metrics, and a line in the log for each request.
// Thread-safe, and nothing here waits for a step.
class Metrics {
 public:
  // The prefix must pass IsValidPrefix, and the log must outlive this object.
  Metrics(const MetricsOptions& options, const MemoryPlan& plan, Log& log);
  ~Metrics();

  static bool IsValidPrefix(std::string_view prefix);

  // Counts an inference request that was refused before it was accepted, by the kind of refusal.
  void CountRejection(const absl::Status& refusal);

  void ObserveQueueTime(Seconds time);
  void CountCacheLookup(int num_tokens, int num_hit_tokens);
  void CountPromptTokens(int num_tokens);
  void CountFirstToken(Seconds since_accepted);
  void CountNextToken(Seconds since_previous);
  void CountEnding(const RequestSummary& request, const absl::Status& ending);

  void CountStep();
  void CountComputed(int num_tokens);
  void CountRestart();
  void CountGrammarRestart();
  void CountLateMasks(int num_masks);
  void ObserveRelease(Seconds latency);
  void SetStatus(const ServerStatus& status, uint64_t num_preemptions);
  void SetWorkers(std::span<const WorkerState> workers);

  // The text exposition format.
  std::string Scrape() const;

 private:
  struct Series;
  std::unique_ptr<Series> series_;
  Log& log_;
  bool workers_are_local_;
};

}  // namespace cistern
