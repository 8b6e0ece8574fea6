#include "scheduler/cli/bench_command.h"

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "scheduler/bench/report.h"
#include "scheduler/cli/print.h"
#include "scheduler/server/this_process.h"

namespace cistern {
namespace {

constexpr int kDefaultConcurrency = 16;
constexpr int kWarmupTokens = 8;

// Short requests, with prompts that the run will not repeat.
absl::Status WarmUp(const BenchTarget& target, WorkloadOptions options, int num_requests) {
  options.input_tokens = options.output_tokens = {kWarmupTokens, kWarmupTokens};
  options.requests_per_second.reset();
  ++options.seed;
  Workload workload(options);
  for (const ReplyTrace& trace : RunLoad(target, workload, num_requests, /*max_concurrency=*/1)) {
    RETURN_IF_ERROR(WithContext(trace.status, "warming up"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunBench(const BenchFlags& flags) {
  std::signal(SIGPIPE, SIG_IGN);
  AllowAllOpenFiles();
  BenchTarget target = flags.target;
  if (const char* key = std::getenv("CISTERN_API_KEY")) target.api_key = key;
  WorkloadOptions options = flags.workload;
  // With the same prompts each time, a second run would measure the server's prefix cache.
  options.seed = flags.seed.value_or(std::random_device()());
  if (options.model.empty()) {
    ASSIGN_OR_RETURN(options.model, AskForModelName(target));
  }
  RETURN_IF_ERROR(WarmUp(target, options, flags.num_warmups));

  fmt::print(stderr, "Sending {} requests to {}, with --seed {}.\n", flags.num_requests,
             options.model, options.seed);
  Workload workload(options);
  const int max_concurrency = flags.max_concurrency.value_or(
      options.requests_per_second ? flags.num_requests : kDefaultConcurrency);
  const BenchReport report =
      BenchReport::Of(RunLoad(target, workload, flags.num_requests, max_concurrency));
  RETURN_IF_ERROR(Print(flags.json ? report.AsJson() : report.AsTable()));
  if (report.num_failed == 0) return absl::OkStatus();
  return absl::UnknownError(fmt::format("{} of {} requests failed. The first: {}",
                                        report.num_failed, flags.num_requests,
                                        report.first_failure));
}

}  // namespace cistern
