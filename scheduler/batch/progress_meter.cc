#include "scheduler/batch/progress_meter.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <utility>

namespace cistern {
namespace {

constexpr std::chrono::milliseconds kBarPeriod(100);
constexpr std::chrono::milliseconds kLinePeriod(5000);
constexpr int kBarColumns = 16;
constexpr int kMaxErrorsShown = 5;

void Show(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stderr); }

// The bar must fit on one line, or a carriage return could not redraw it.
size_t UsableColumns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col - 1 : 79;
}

std::string Duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 10) return fmt::format("{:.1f}s", seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

std::string Rate(int64_t count, double seconds) {
  const double rate = static_cast<double>(count) / seconds;
  return fmt::format("{:.{}f}", rate, rate < 10 ? 2 : 0);
}

}  // namespace

void ProgressMeter::Count(const Row& row, const Usage& usage) {
  ++rows_.num_done;
  usage_.num_prompt_tokens += usage.num_prompt_tokens;
  usage_.num_generated_tokens += usage.num_generated_tokens;
  if (!row.error) return;
  const int64_t num_failed = ++rows_.num_failed - earlier_.num_failed;
  if (num_failed <= kMaxErrorsShown)
    PrintLine(fmt::format("{}: {}", row.location, row.error->message));
  if (num_failed == 1 && row.error->param == "model") {
    PrintLine(
        "Take `model` out of the rows, or give it to --served-model-name; then add --overwrite.");
  }
  if (num_failed == kMaxErrorsShown + 1) PrintLine("Further errors are only in the output.");
}

void ProgressMeter::PrintLine(std::string_view line) {
  EraseBar();
  Show(fmt::format("{}\n", line));
}

void ProgressMeter::ShowIfDue() {
  const Clock::time_point now = Clock::now();
  if (now - shown_at_ < (draws_bar_ ? kBarPeriod : kLinePeriod)) return;
  shown_at_ = now;

  // Rows can be added to the file while it is read.
  const int64_t total = std::max(num_expected_.value_or(0), rows_.num_done);
  const int64_t num_new = rows_.num_done - earlier_.num_done;
  std::string figures = num_expected_ ? fmt::format("{}/{} rows", rows_.num_done, total)
                                      : fmt::format("{} rows", rows_.num_done);
  if (rows_.num_failed > 0) figures += fmt::format(", {} failed", rows_.num_failed);
  if (num_new > 0) figures += fmt::format(", {} rows/s", Rate(num_new, seconds()));
  if (num_new > 0 && num_expected_) {
    const auto num_left = static_cast<double>(total - rows_.num_done);
    figures +=
        fmt::format(", {} left", Duration(seconds() * num_left / static_cast<double>(num_new)));
  }
  if (!draws_bar_) {
    PrintLine(figures);
    return;
  }
  if (total > 0 && num_expected_) {
    const std::string filled(kBarColumns * rows_.num_done / total, '=');
    figures = fmt::format("[{:<{}}] {}", filled, kBarColumns, figures);
  }
  Show(fmt::format("\r{}\x1b[K", figures.substr(0, UsableColumns())));
  bar_is_drawn_ = true;
}

void ProgressMeter::PrintSummary(std::string_view output_name) {
  const int64_t num_new = rows_.num_done - earlier_.num_done;
  PrintLine(fmt::format("Done: {} rows in {}, {} succeeded, {} failed.", rows_.num_done,
                        output_name, rows_.num_done - rows_.num_failed, rows_.num_failed));
  if (num_new == 0) return;
  PrintLine(
      fmt::format("Ran {} in {}, at {} rows/s: {} prompt tokens, and {} generated at {} tokens/s.",
                  num_new, Duration(seconds()), Rate(num_new, seconds()), usage_.num_prompt_tokens,
                  usage_.num_generated_tokens, Rate(usage_.num_generated_tokens, seconds())));
}

double ProgressMeter::seconds() const {
  return std::max(std::chrono::duration<double>(Clock::now() - started_at_).count(), 1e-3);
}

void ProgressMeter::EraseBar() {
  if (std::exchange(bar_is_drawn_, false)) Show("\r\x1b[K");
}

}  // namespace cistern
