#include "scheduler/cli/batch/row_splitter.h"

#include <algorithm>
#include <utility>

#include "common/stable_hash.h"
#include "common/units.h"
#include "scheduler/api/http/json_reader.h"

namespace cistern {
namespace {

constexpr size_t kSampleBytes = 64 * kKiB;  // What the format is judged by.
constexpr size_t kMaxOpenBrackets = 2 * size_t{kMaxJsonDepth};

// Removes the first line that is not blank, and returns it without the spaces before it.
std::string_view TakeLine(std::string_view& text) {
  text = SkipSpaces(text);
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(line.size());
  return line;
}

bool HasJsonRow(std::string_view text) {
  if (SkipSpaces(text).starts_with('{') || SkipSpaces(text).starts_with('[')) return true;
  while (!text.empty()) {
    const std::string_view line = TakeLine(text);
    if (line.starts_with('{') && SkipSpaces(line.substr(1)).starts_with('"')) return true;
  }
  return false;
}

// Whether it is an array, or objects that are spread over lines, and not JSON Lines.
bool HasItems(std::string_view text) {
  const std::string_view first = TakeLine(text);
  const std::string_view second = TakeLine(text);
  if (first.starts_with('{')) return SkipSpaces(first.substr(1)).empty() && second.starts_with('"');
  if (!first.starts_with('[')) return false;
  // A first line that is a whole list, or like "[INFO] ...", is a bad row if others follow it.
  const std::string_view item = SkipSpaces(first.substr(1));
  const bool opens_array = item.empty() || item.starts_with('{') || item.starts_with('"');
  return second.empty() || (opens_array && !JsonValue::Parse(first).ok());
}

// Whether more of the file could change what the two above say.
bool IsUndecided(std::string_view text) {
  if (!HasJsonRow(text)) return true;
  const std::string_view first = TakeLine(text);
  const bool is_row = first.starts_with('{') && !SkipSpaces(first.substr(1)).empty();
  return !is_row && SkipSpaces(text).empty();
}

absl::Status CheckFormat(std::string_view sample, InputFormat format) {
  if (format == InputFormat::kJson && HasJsonRow(sample)) return absl::OkStatus();
  if (sample.find('\0') != std::string_view::npos) {
    return Invalid("is binary, or in an encoding other than UTF-8 and UTF-16");
  }
  if (format == InputFormat::kText || SkipSpaces(sample).empty()) return absl::OkStatus();
  const bool is_table = TakeLine(sample).find_first_of(",;\t") != std::string_view::npos;
  return Invalid(
      "is not JSON Lines or a JSON array{}. For a prompt a line, name the file *.txt or give "
      "--input-format text",
      is_table ? "; if it is CSV, export it as JSON Lines" : "");
}

}  // namespace

// Collects a row a piece at a time. Spaces count only once something follows them.
class RowSplitter::Builder {
 public:
  Builder(RowText row, int64_t max_bytes) : row_(std::move(row)), max_bytes_(max_bytes) {}

  bool in_string() const { return in_string_; }

  void Add(std::string_view piece) {
    const bool is_json = row_.format == InputFormat::kJson;
    const bool is_space = IsSpace(piece);
    if (num_bytes_ < max_bytes_) row_.text += piece.substr(0, max_bytes_ - num_bytes_);
    num_bytes_ += std::ssize(piece);
    if (!is_json || in_string_ || !is_space) hash_.Add(piece);
    if (!is_space) {
      row_.num_bytes = num_bytes_;
      row_.digest = hash_.value();
    }
    if (!is_json) return;
    // No string goes past its line, so a lost quote does not swallow the rest of the file.
    if (piece == "\n") in_string_ = false;
    if (piece == "\"" && !escaped_) in_string_ = !in_string_;
    escaped_ = in_string_ && !escaped_ && piece == "\\";
  }

  RowText Finish() {
    row_.text.resize(std::min(std::ssize(row_.text), row_.num_bytes));
    return std::move(row_);
  }

 private:
  RowText row_;
  int64_t max_bytes_;
  int64_t num_bytes_ = 0;
  StableHash hash_;
  bool in_string_ = false;
  bool escaped_ = false;
};

absl::StatusOr<RowSplitter> RowSplitter::Open(ByteSource bytes, InputFormat format) {
  TextSource source(std::move(bytes));
  const auto needs_more = [&] {
    const std::string_view sample = source.buffered();
    if (sample.size() >= kSampleBytes) return false;
    return format == InputFormat::kJson ? IsUndecided(sample) : sample.empty();
  };
  while (needs_more() && source.ReadMore()) continue;
  RETURN_IF_ERROR(source.status());
  RETURN_IF_ERROR(CheckFormat(source.buffered(), format));
  const bool has_items = format == InputFormat::kJson && HasItems(source.buffered());
  return RowSplitter(std::move(source), format, has_items);
}

absl::StatusOr<std::optional<RowText>> RowSplitter::Next(int64_t max_bytes) {
  if (!SkipToRow()) {
    RETURN_IF_ERROR(source_.status());
    if (in_array_) return Invalid("ends before its array is closed: is it cut short?");
    return std::nullopt;
  }
  const int64_t first_line = line_;
  Builder row({.format = format_, .number = ++num_rows_, .line = line_, .is_item = has_items_},
              max_bytes);
  bool is_whole = true;
  if (has_items_) {
    is_whole = ReadItem(row);
  } else {
    ReadLine(row);
  }
  RETURN_IF_ERROR(source_.status());
  if (!is_whole) {
    return Invalid("item {}, which starts on line {}, never ends: is the file cut short?",
                   num_rows_, first_line);
  }
  return row.Finish();
}

void RowSplitter::Skip(std::string_view peeked) {
  if (peeked == "\n") ++line_;
  source_.Skip(peeked);
}

bool RowSplitter::SkipToRow() {
  for (std::string_view next = source_.Peek(); !next.empty(); next = source_.Peek()) {
    const bool is_bracket = has_items_ && next == (in_array_ ? "]" : "[");
    if (!is_bracket && !IsSpace(next) && !(has_items_ && next == ",")) return true;
    if (is_bracket) in_array_ = !in_array_;
    Skip(next);
  }
  return false;
}

void RowSplitter::ReadLine(Builder& row) {
  for (std::string_view next = source_.Peek(); !next.empty() && next != "\n";
       next = source_.Peek()) {
    row.Add(next);
    Skip(next);
  }
}

// Returns false if the file ends inside the item. One that has lost its closing brace ends where
// the next begins, or where the array does.
bool RowSplitter::ReadItem(Builder& row) {
  std::string open;  // The brackets that have not been closed.
  char last = '\0';  // Spaces and the insides of strings aside.
  bool last_is_stray = false;
  for (std::string_view next = source_.Peek(); !next.empty(); next = source_.Peek()) {
    const char mark = row.in_string() || IsSpace(next) ? '\0' : next[0];
    const bool is_between = mark == ',' || mark == ']' || next == "\n";
    if (open.empty() && last != '\0' && is_between) return true;
    if (mark == '{' && open == "{" && last != ':') return true;

    row.Add(next);
    Skip(next);
    if (mark == '\0') continue;
    last = mark;
    last_is_stray = false;
    if ((mark == '{' || mark == '[') && open.size() < kMaxOpenBrackets) open += mark;
    if (mark != '}' && mark != ']') continue;
    const size_t opener = open.rfind(mark == '}' ? '{' : '[');
    last_is_stray = opener == std::string::npos;
    if (opener == 0) return true;
    if (!last_is_stray) open.resize(opener);
  }
  if (last == ']' && last_is_stray) return std::exchange(in_array_, false);
  return open.empty() && !in_array_;
}

}  // namespace cistern
