#include "scheduler/cli/batch/resume.h"

#include <cerrno>
#include <fstream>

#include "scheduler/cli/batch/output_line.h"

namespace cistern {
namespace {

absl::Status CheckJob(const JobStamp& found, const JobStamp& job) {
  if (found.model != job.model) return Invalid("was made by another model or chat template");
  if (found.defaults != job.defaults) {
    return Invalid("was made with other defaults (--max-tokens, --temperature)");
  }
  if (found.seed != job.seed) return Invalid("was made with --seed {}", found.seed);
  return absl::OkStatus();
}

absl::Status CheckRow(const RowId& id, const std::optional<Row>& row, const std::string& input) {
  if (!row) return Invalid("was made from another input: it has more rows than {}", input);
  if (row->digest == id.row_digest) return absl::OkStatus();
  return Invalid("was made from another input: its row {} does not answer {} of {}", row->number,
                 row->place, input);
}

absl::Status Refusal(const std::string& path, const absl::Status& check) {
  if (check.ok()) return check;
  return absl::FailedPreconditionError(
      fmt::format("cannot resume: {} {}. Give another output, or --overwrite to replace it", path,
                  MessageOf(check)));
}

// A line that is no whole row is dropped if it is what a kill leaves: the start of the last one.
absl::Status CheckTorn(const OutputLine& line, int64_t line_number, bool follows_rows,
                       bool is_last) {
  if (!follows_rows && !line.starts_as_a_row)
    return Invalid("is not the output of `cistern batch`");
  if (is_last && line.starts_as_an_object && !line.is_object) return absl::OkStatus();
  return Invalid("is damaged at line {}, and would resume without that line and those after it",
                 line_number);
}

absl::StatusOr<EarlierWork> Scan(const std::string& path, std::streambuf& file, RowReader& rows,
                                 JobStamp job, bool seed_is_given,
                                 const std::function<bool()>& should_stop) {
  EarlierWork work;
  int64_t num_bytes = 0;
  for (int64_t line_number = 1; file.sgetc() != EOF; ++line_number) {
    const OutputLine line = ReadOutputLine(file);
    num_bytes += line.num_bytes;
    if (line.is_blank) continue;
    if (!line.id) {
      RETURN_IF_ERROR(
          Refusal(path, CheckTorn(line, line_number, work.num_rows > 0, file.sgetc() == EOF)));
      break;
    }
    if (work.num_rows == 0 && !seed_is_given) job.seed = line.id->job.seed;
    RETURN_IF_ERROR(Refusal(path, CheckJob(line.id->job, job)));
    ASSIGN_OR_RETURN(const std::optional<Row> row, rows.Next(RowDefaults(), should_stop));
    RETURN_IF_ERROR(Refusal(path, CheckRow(*line.id, row, rows.input().name())));
    work = {.num_rows = work.num_rows + 1,
            .num_failed = work.num_failed + (line.failed ? 1 : 0),
            .num_bytes = num_bytes,
            .lacks_newline = !line.has_newline,
            .job_seed = job.seed};
  }
  return work;
}

}  // namespace

absl::StatusOr<EarlierWork> FindEarlierWork(const std::string& path, RowReader& rows,
                                            const JobStamp& job, bool seed_is_given,
                                            const std::function<bool()>& should_stop) {
  std::filebuf file;
  if (file.open(path, std::ios::in | std::ios::binary) == nullptr) return SystemError(errno, path);
  try {
    return Scan(path, file, rows, job, seed_is_given, should_stop);
  } catch (const std::ios::failure& error) {
    return absl::UnknownError(fmt::format("cannot read {}: {}", path, error.code().message()));
  }
}

}  // namespace cistern
