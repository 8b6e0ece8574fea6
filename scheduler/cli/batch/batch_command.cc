#include "scheduler/cli/batch/batch_command.h"

#include <csignal>
#include <memory>
#include <random>

#include "scheduler/cli/batch/job.h"
#include "scheduler/cli/batch/local_runner.h"
#include "scheduler/cli/batch/remote_runner.h"
#include "scheduler/cli/batch/resume.h"
#include "scheduler/cli/this_process.h"

namespace cistern {
namespace {

// A job opens no ports, so what their connections would take goes to the pool.
absl::StatusOr<PlannedModel> PlanForJob(ModelFlags flags) {
  flags.sizing.max_http_connections = 0;
  flags.sizing.max_grpc_connections = 0;
  flags.sizing.max_grpc_calls = 0;
  return PlanModel(flags, Purpose::kRun);
}

uint64_t RandomSeed() {
  std::random_device random;
  return std::uniform_int_distribution<uint64_t>()(random);
}

absl::Status CheckStop(Shutdown& shutdown) {
  const std::optional<absl::Status> reason = shutdown.WaitFor({});
  if (!reason) return absl::OkStatus();
  return reason->ok() ? absl::CancelledError("interrupted") : *reason;
}

absl::Status WithHowToGoOn(const absl::Status& failure, const OutputFile& output, bool overwrite) {
  if (failure.ok() || !output.is_file()) return failure;
  return {failure.code(),
          fmt::format("{}. The finished rows are in {}: to go on, run the same command again{}",
                      MessageOf(failure), output.name(), overwrite ? " without --overwrite" : "")};
}

absl::StatusOr<int64_t> RunRows(const BatchFlags& flags, BatchInput& input, OutputFile& output,
                                Runner& runner, Shutdown& shutdown) {
  const auto should_stop = [&shutdown] { return !CheckStop(shutdown).ok(); };
  RowReader rows(input, runner.model().max_request_bytes);
  RowDefaults defaults{flags.max_tokens, flags.temperature, flags.seed.value_or(RandomSeed())};
  EarlierWork earlier;
  if (output.is_file() && !flags.overwrite) {
    const JobStamp stamp = JobStamp::Of(runner.model().fingerprint, defaults);
    ASSIGN_OR_RETURN(
        earlier, FindEarlierWork(output.name(), rows, stamp, flags.seed.has_value(), should_stop));
    defaults.job_seed = earlier.job_seed.value_or(defaults.job_seed);
  }

  // The output is changed only once the model is known to load.
  const bool has_work = input.num_rows() != earlier.num_rows;
  if (has_work) RETURN_IF_ERROR(runner.Begin());
  RETURN_IF_ERROR(output.Begin(earlier.num_bytes, should_stop));
  if (earlier.lacks_newline) RETURN_IF_ERROR(output.Write("\n"));

  Tally tally({earlier.num_rows, earlier.num_failed}, input.num_rows(),
              /*draws_bar=*/isatty(STDERR_FILENO) == 1 && !output.is_terminal());
  if (!has_work) {
    RETURN_IF_ERROR(output.Sync());
    tally.SaySummary(output.name());
    return earlier.num_failed;
  }
  if (input.is_json_read_as_text()) {
    tally.Say("Each line is taken as a prompt, though it looks like JSON: see --input-format.");
  }
  if (earlier.num_rows > 0) tally.Say(fmt::format("Resuming after row {}.", earlier.num_rows));
  tally.Say(fmt::format("Running {} on {}, with --seed {}.", input.name(), runner.model().name,
                        defaults.job_seed));
  Job job({.defaults = defaults,
           .retry_timeout = FromSeconds(flags.retry_timeout_seconds),
           .check_stop = [&shutdown] { return CheckStop(shutdown); }},
          rows, runner, output, tally);
  RETURN_IF_ERROR(WithHowToGoOn(job.Run(), output, flags.overwrite));
  tally.SaySummary(output.name());
  ASSIGN_OR_RETURN(const std::string last_word, runner.Finish());
  if (!last_word.empty()) tally.Say(last_word);
  return tally.rows().num_failed;
}

}  // namespace

absl::StatusOr<int64_t> RunBatch(const BatchFlags& flags) {
  ASSIGN_OR_RETURN(const auto input, BatchInput::Open(flags.input, flags.input_format));
  ASSIGN_OR_RETURN(OutputFile output, OutputFile::Open(flags.output, input->file()));
  std::optional<PlannedModel> model;
  if (!flags.uses_server) {
    ASSIGN_OR_RETURN(model, PlanForJob(flags.model));
  }

  // A closed pipe and a file at its size limit are errors of the write that meets them.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  AllowAllOpenFiles();
  Shutdown shutdown;
  Log log(LogFormat::kText, LogLevel::kWarning);
  ASSIGN_OR_RETURN(
      const std::unique_ptr<Runner> runner,
      model ? MakeLocalRunner(flags, *model, shutdown, log) : MakeRemoteRunner(flags.client));
  return RunRows(flags, *input, output, *runner, shutdown);
}

}  // namespace cistern
