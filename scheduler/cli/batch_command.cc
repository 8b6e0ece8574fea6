#include "scheduler/cli/batch_command.h"

#include <csignal>
#include <memory>
#include <random>

#include "common/os/queued_streams.h"
#include "scheduler/batch/job.h"
#include "scheduler/batch/local_runner.h"
#include "scheduler/batch/output/resume.h"
#include "scheduler/batch/remote_runner.h"
#include "scheduler/server/this_process.h"

namespace cistern {
namespace {

// A job opens no ports, so the memory for connections goes to the KV pool instead.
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
  return reason ? AsInterruption(*reason) : absl::OkStatus();
}

absl::Status WithResumeAdvice(const absl::Status& failure, const OutputFile& output,
                              bool overwrite) {
  if (failure.ok() || !output.is_file()) return failure;
  const bool has_remedy = absl::IsInvalidArgument(failure);
  return {failure.code(),
          fmt::format("{}. To go on from the rows that {} holds, {}{}", MessageOf(failure),
                      output.name(),
                      has_remedy ? "then run the job again" : "run the same command again",
                      overwrite ? " without --overwrite" : "")};
}

// One run of a job. It checks what earlier runs wrote, runs the remaining rows, and then checks
// that the output is complete.
class BatchRun {
 public:
  BatchRun(const BatchFlags& flags, BatchInput& input, OutputFile& output, Runner& runner,
           Shutdown& shutdown)
      : flags_(flags), input_(input), output_(output), runner_(runner), shutdown_(shutdown) {}
  BatchRun(const BatchRun&) = delete;
  BatchRun& operator=(const BatchRun&) = delete;

  // Returns the number of error rows.
  absl::StatusOr<int64_t> Run() {
    if (output_.is_file() && !flags_.overwrite) RETURN_IF_ERROR(Resume());
    RETURN_IF_ERROR(output_.Keep(earlier_.num_bytes, should_stop_));

    // The output is changed only after the model has loaded and matches the earlier rows.
    ASSIGN_OR_RETURN(const bool has_work, rows_.HasMoreRows());
    const bool needs_identity = earlier_.stamp && !has_version_1_stamp();
    if (has_work || needs_identity) RETURN_IF_ERROR(runner_.Begin());
    if (needs_identity) {
      RETURN_IF_ERROR(CheckIdentity(output_.name(), *earlier_.stamp, runner_.model().identity));
    }
    RETURN_IF_ERROR(output_.Begin());
    if (earlier_.lacks_newline) RETURN_IF_ERROR(output_.Write("\n"));

    ProgressMeter progress({earlier_.num_rows, earlier_.num_failed}, input_.num_rows(),
                           /*draws_bar=*/isatty(STDERR_FILENO) == 1 && !output_.is_terminal());
    if (!earlier_.mended_item.empty()) {
      progress.PrintLine(fmt::format(
          "Warning: items that failed have since been edited, the first at {}. Their error rows "
          "stay: to run them, put them in a new file.",
          earlier_.mended_item));
    }
    absl::Status status = has_work ? RunRows(progress) : absl::OkStatus();
    if (status.ok()) status = output_.Finish();
    RETURN_IF_ERROR(WithResumeAdvice(status, output_, flags_.overwrite));
    if (progress.rows().num_done == 0) {
      progress.PrintLine(
          fmt::format("Warning: {} is empty: it has no rows to run.", input_.name()));
    }
    progress.PrintSummary(output_.name());
    RETURN_IF_ERROR(runner_summary_.status());
    if (!runner_summary_->empty()) progress.PrintLine(*runner_summary_);
    return progress.rows().num_failed;
  }

 private:
  bool has_version_1_stamp() const {
    return earlier_.stamp && earlier_.stamp->version == IdVersion::kSampledWeights;
  }

  absl::Status Resume() {
    const ResumingJob job{runner_.model().fingerprint, defaults_, flags_.seed.has_value()};
    ASSIGN_OR_RETURN(earlier_, FindEarlierWork(output_.name(), rows_, job, should_stop_));
    if (earlier_.stamp) defaults_.job_seed = earlier_.stamp->seed;
    // If every row failed, a flag such as --max-model-len may have been the cause, and starting
    // again loses nothing.
    starts_again_ = earlier_.num_rows > 0 && !earlier_.successes.any && input_.is_file();
    if (!starts_again_) return absl::OkStatus();
    earlier_ = {};
    return rows_.Rewind();
  }

  void PrintStart(ProgressMeter& progress) const {
    if (input_.is_json_read_as_text()) {
      progress.PrintLine(
          "Each line is taken as a prompt, though it looks like JSON: see --input-format.");
    }
    if (starts_again_) progress.PrintLine("Starting again, as no row in the output had succeeded.");
    if (earlier_.num_rows > 0) {
      progress.PrintLine(fmt::format("Resuming after row {}.", earlier_.num_rows));
    }
    if (has_version_1_stamp()) {
      progress.PrintLine(
          "An older release began this output, so only samples of the weights are compared.");
    }
    progress.PrintLine(fmt::format("Running {} on {}, with --seed {}.", input_.name(),
                                   runner_.model().name, defaults_.job_seed));
  }

  // Repeats while rows are being appended to the input.
  absl::Status RunRows(ProgressMeter& progress) {
    PrintStart(progress);
    const auto check_stop = [this] {
      RETURN_IF_ERROR(CheckStop(shutdown_));
      return input_.CheckUnchanged();
    };
    const JobStamp fresh = JobStamp::Of(runner_.model().identity, defaults_, input_.format());
    const Job::Options options{.defaults = defaults_,
                               .stamp = earlier_.stamp.value_or(fresh),
                               .retry_timeout = FromSeconds(flags_.retry_timeout_seconds),
                               .check_stop = check_stop};
    for (bool has_more = true; has_more;) {
      RETURN_IF_ERROR(Job(options, rows_, runner_, output_, progress, earlier_.successes).Run());
      runner_summary_ = runner_.Finish();
      ASSIGN_OR_RETURN(has_more, rows_.HasMoreRows());
    }
    return absl::OkStatus();
  }

  const BatchFlags& flags_;
  BatchInput& input_;
  OutputFile& output_;
  Runner& runner_;
  Shutdown& shutdown_;

  const std::function<bool()> should_stop_ = [this] { return !CheckStop(shutdown_).ok(); };
  RowReader rows_{input_, runner_.model().max_request_bytes};
  RowDefaults defaults_{flags_.max_tokens, flags_.temperature, flags_.seed.value_or(RandomSeed())};
  EarlierWork earlier_;
  bool starts_again_ = false;
  absl::StatusOr<std::string> runner_summary_ = "";  // Printed after the job's own summary.
};

}  // namespace

absl::StatusOr<int64_t> RunBatch(const BatchFlags& flags) {
  QueueStderr();
  ASSIGN_OR_RETURN(const auto input,
                   BatchInput::Open(flags.input, flags.input_format, flags.encoding));
  ASSIGN_OR_RETURN(OutputFile output, OutputFile::Open(flags.output, input->file()));
  std::optional<PlannedModel> model;
  if (!flags.uses_server) {
    ASSIGN_OR_RETURN(model, PlanForJob(flags.model));
  }

  // A closed pipe or a file at its size limit must fail the write, and not kill the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  AllowAllOpenFiles();
  Shutdown shutdown;
  Log log(LogFormat::kText, LogLevel::kWarning);
  ASSIGN_OR_RETURN(
      const std::unique_ptr<Runner> runner,
      model ? MakeLocalRunner(flags, *model, shutdown, log)
            : MakeRemoteRunner(flags.client, FromSeconds(flags.retry_timeout_seconds), shutdown));
  return BatchRun(flags, *input, output, *runner, shutdown).Run();
}

}  // namespace cistern
