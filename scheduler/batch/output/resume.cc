#include "scheduler/batch/output/resume.h"

#include <cerrno>
#include <fstream>

#include "scheduler/batch/output/output_line.h"

namespace cistern {
namespace {

absl::Status AnotherModelError() {
  return Invalid(
      "was made by another model: its weights, tokenizer, chat template, --quantization or 8-bit "
      "--kv-cache-dtype differed");
}

absl::Status CheckJob(const JobStamp& found, const ResumingJob& job, InputFormat format) {
  if (found.version == IdVersion::kSampledWeights &&
      found.model != HashOfModel(job.model_fingerprint)) {
    return AnotherModelError();
  }
  if (found.defaults != HashOfDefaults(found.version, job.defaults, format)) {
    return Invalid("was made with other defaults (--max-tokens, --temperature, --input-format)");
  }
  if (found.seed != job.defaults.job_seed) return Invalid("was made with --seed {}", found.seed);
  return absl::OkStatus();
}

absl::Status CheckRow(const RowId& id, const std::optional<Row>& row, const std::string& input) {
  if (!row) return Invalid("was made from another input: it has more rows than {}", input);
  if (row->digest == id.row_digest) return absl::OkStatus();
  return Invalid(
      "was made from another input, or with another --encoding: its row {} does not answer {} of "
      "{}",
      row->number, row->location, input);
}

absl::Status Refusal(const std::string& path, const absl::Status& check) {
  if (check.ok()) return check;
  return absl::FailedPreconditionError(
      fmt::format("cannot resume: {} {}. Give another output, or --overwrite to replace it", path,
                  MessageOf(check)));
}

// Checks a line that is not a whole row. It may be dropped only if it is the start of the last row,
// which is what a killed job leaves.
absl::Status CheckTorn(const OutputLine& line, int64_t line_number, bool follows_rows,
                       bool is_last) {
  if (!follows_rows && !line.starts_as_a_row)
    return Invalid("is not the output of `cistern batch`");
  if (is_last && line.starts_as_an_object && !line.is_object) return absl::OkStatus();
  return Invalid("is damaged at line {}, and would resume without that line and those after it",
                 line_number);
}

absl::StatusOr<EarlierWork> Scan(const std::string& path, std::streambuf& file, RowReader& rows,
                                 ResumingJob job, const std::function<bool()>& should_stop) {
  EarlierWork work;
  int64_t num_bytes = 0;
  absl::Status mismatch;  // The first since the last row that matched.
  for (int64_t line_number = 1; file.sgetc() != EOF; ++line_number) {
    const OutputLine line = ReadOutputLine(file);
    num_bytes += line.num_bytes;
    if (line.is_blank) continue;
    if (!line.id) {
      RETURN_IF_ERROR(
          Refusal(path, CheckTorn(line, line_number, work.num_rows > 0, file.sgetc() == EOF)));
      break;
    }
    const JobStamp& stamp = line.id->job;
    if (!work.stamp) {
      if (!job.seed_is_given) job.defaults.job_seed = stamp.seed;
      RETURN_IF_ERROR(Refusal(path, CheckJob(stamp, job, rows.input().format())));
      work.stamp = stamp;
    } else if (stamp != *work.stamp) {
      return Refusal(path, Invalid("has a row of another job at line {}", line_number));
    }
    ASSIGN_OR_RETURN(std::optional<Row> row, rows.Next(job.defaults, should_stop));
    const absl::Status match = CheckRow(*line.id, row, rows.input().name());
    if (!match.ok() && row && line.failed && file.sgetc() == EOF) {
      // The input may have ended in the middle of this row last time, so the row is run again.
      rows.PutBack(*std::move(row));
      break;
    }
    // A mistake in an item of an array can make the whole file unreadable, so an item that failed
    // may be mended. A later row must then match, to show that no item was added or removed.
    if (match.ok()) {
      mismatch = absl::OkStatus();
    } else if (row && row->is_item && line.failed) {
      mismatch.Update(match);
      if (work.mended_item.empty()) work.mended_item = row->location;
    } else {
      return Refusal(path, match);
    }
    ++work.num_rows;
    work.num_bytes = num_bytes;
    work.lacks_newline = !line.has_newline;
    if (line.failed) {
      ++work.num_failed;
    } else {
      work.successes.Add(*row);
    }
  }
  RETURN_IF_ERROR(Refusal(path, mismatch));
  return work;
}

}  // namespace

absl::StatusOr<EarlierWork> FindEarlierWork(const std::string& path, RowReader& rows,
                                            const ResumingJob& job,
                                            const std::function<bool()>& should_stop) {
  std::filebuf file;
  if (file.open(path, std::ios::in | std::ios::binary) == nullptr) return SystemError(errno, path);
  try {
    return Scan(path, file, rows, job, should_stop);
  } catch (const std::ios::failure& error) {
    return absl::UnknownError(fmt::format("cannot read {}: {}", path, error.code().message()));
  }
}

absl::Status CheckIdentity(const std::string& path, const JobStamp& found,
                           std::string_view model_identity) {
  if (found.model == HashOfModel(model_identity)) return absl::OkStatus();
  return Refusal(path, AnotherModelError());
}

}  // namespace cistern
