#include "scheduler/batch/input/row_splitter.h"

#include <algorithm>
#include <utility>

#include "common/stable_hash.h"
#include "common/units.h"
#include "scheduler/json/mistakes.h"
#include "scheduler/json/reader.h"

namespace cistern {
namespace {

constexpr size_t kSampleBytes = 64 * kKiB;  // The start of the file, which decides its format.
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

// True for an array or for objects that span lines, and false for JSON Lines.
bool HasItems(std::string_view text) {
  const std::string_view first = TakeLine(text);
  const std::string_view second = TakeLine(text);
  if (first.starts_with('{')) return second.starts_with('"') && !JsonValue::Parse(first).ok();
  if (!first.starts_with('[')) return false;
  // A first line like "[1, 2]" or "[INFO] ..." is a bad row if others follow it.
  const std::string_view item = SkipSpaces(first.substr(1));
  return second.empty() || item.empty() || item.starts_with('{') ||
         (item.starts_with('"') && !JsonValue::Parse(first).ok());
}

// Whether more of the file could change the result of HasJsonRow or HasItems.
bool IsUndecided(std::string_view text) {
  if (!HasJsonRow(text)) return true;
  const std::string_view first = TakeLine(text);
  const bool is_row = first.starts_with('{') && JsonValue::Parse(first).ok();
  return !is_row && SkipSpaces(text).empty();
}

absl::Status CheckFormat(std::string_view sample, InputFormat format) {
  // A zero byte in one row of JSON is that row's error, but as the second byte it means UTF-16.
  const size_t first_zero = sample.find('\0');
  if (format == InputFormat::kJson && HasJsonRow(sample) && first_zero != 1) {
    return absl::OkStatus();
  }
  if (first_zero != std::string_view::npos) {
    return Invalid(
        "has zero bytes, so it is binary, or UTF-16 or UTF-32 without a byte order mark: save it "
        "as UTF-8, or name its encoding, as in --encoding UTF-16LE");
  }
  if (format == InputFormat::kText || SkipSpaces(sample).empty()) return absl::OkStatus();
  const std::string_view first = TakeLine(sample);
  const std::string_view mistake = NameJsonMistake(first, 0);
  if (!mistake.empty() && HasJsonRow(sample)) {
    return Invalid("its first line is not JSON: {}", mistake);
  }
  const bool is_table = first.find_first_of(",;\t") != std::string_view::npos;
  return Invalid(
      "is not JSON Lines or a JSON array{}. For a prompt a line, name the file *.txt or give "
      "--input-format text",
      is_table ? "; if it is CSV, export it as JSON Lines" : "");
}

bool IsOneOf(char mark, std::string_view marks) {
  return marks.find(mark) != std::string_view::npos;
}

// Whether JSON forbids `mark` after `last`, where one of them is a quote. The cause is a stray or
// missing quote or comma.
bool IsMisquoted(char last, char mark) {
  return last == '"' ? !IsOneOf(mark, ",:}]")
                     : mark == '"' && last != '\0' && !IsOneOf(last, "{[,:");
}

// The brackets that are open in an item. A closing bracket also closes any that were left open
// inside its pair.
class Brackets {
 public:
  bool empty() const { return open_.empty(); }
  bool is_in_object() const { return open_.ends_with('{'); }
  bool is_in_outer_object() const { return open_ == "{"; }
  bool ends_with_stray() const { return ends_with_stray_; }  // The last mark closed nothing.

  // Returns true if `mark` closes the item.
  bool Add(char mark) {
    ends_with_stray_ = false;
    if (IsOneOf(mark, "{[") && open_.size() < kMaxOpenBrackets) open_ += mark;
    if (!IsOneOf(mark, "}]")) return false;
    const size_t opener = open_.rfind(mark == '}' ? '{' : '[');
    ends_with_stray_ = opener == std::string::npos;
    if (!ends_with_stray_) open_.resize(opener);
    return opener == 0;
  }

 private:
  std::string open_;
  bool ends_with_stray_ = false;
};

}  // namespace

// Collects a row and its digest a piece at a time. Trailing spaces are left out of both, and in
// JSON the digest also leaves out the spaces between tokens.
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

absl::StatusOr<RowSplitter> RowSplitter::Open(ByteSource bytes, InputFormat format,
                                              std::string_view encoding) {
  ASSIGN_OR_RETURN(TextSource source, TextSource::Open(std::move(bytes), encoding));
  const auto needs_more = [&] {
    const std::string_view sample = source.buffered();
    if (sample.size() >= kSampleBytes) return false;
    if (format == InputFormat::kJson) return IsUndecided(sample);
    return sample.find('\n') == std::string_view::npos;
  };
  while (needs_more() && source.ReadMore()) continue;
  RETURN_IF_ERROR(source.status());
  RETURN_IF_ERROR(CheckFormat(source.buffered(), format));
  return RowSplitter(std::move(source), format);
}

RowSplitter::RowSplitter(TextSource source, InputFormat format)
    : source_(std::move(source)),
      format_(format),
      has_items_(format == InputFormat::kJson && HasItems(source_.buffered())),
      is_json_read_as_text_(format == InputFormat::kText &&
                            SkipSpaces(source_.buffered()).starts_with("{\"")) {}

absl::StatusOr<std::optional<RowText>> RowSplitter::Next(int64_t max_bytes) {
  if (!SkipToRow()) {
    RETURN_IF_ERROR(source_.status());
    if (in_array_) return Invalid("ends before its array is closed: is it cut short?");
    return std::nullopt;
  }
  const int64_t first_line = line_;
  Builder row({.format = format_,
               .encoding = source_.encoding(),
               .number = ++num_rows_,
               .line = line_,
               .is_item = has_items_},
              max_bytes);
  absl::Status delimited;
  if (has_items_) {
    delimited = ReadItem(row);
  } else {
    ReadLine(row);
  }
  RETURN_IF_ERROR(source_.status());
  if (!delimited.ok()) {
    return Invalid("item {}, which starts on line {}, {}", num_rows_, first_line,
                   MessageOf(delimited));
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

// An item that lacks only its closing brace ends where the next item begins, or with the array.
absl::Status RowSplitter::ReadItem(Builder& row) {
  Brackets brackets;
  char last = '\0';  // The previous mark: the first byte of a piece that is not in a string.
  bool may_hold_other_items = false;
  for (std::string_view next = source_.Peek(); !next.empty(); next = source_.Peek()) {
    const char mark = row.in_string() || IsSpace(next) ? '\0' : next[0];
    const bool is_separator = mark == ',' || mark == ']' || next == "\n";
    if (brackets.empty() && last != '\0' && is_separator) return absl::OkStatus();
    if (mark == '{' && brackets.is_in_object() && last != ':') {
      if (brackets.is_in_outer_object()) return absl::OkStatus();
      may_hold_other_items = true;
    }
    if (row.in_string() ? next == "\n" : mark != '\0' && IsMisquoted(last, mark)) {
      return Invalid(
          "has a stray or missing quote or comma, and its end cannot be found: mend it near line "
          "{}, or use JSON Lines, where a broken row affects no other",
          line_);
    }
    row.Add(next);
    Skip(next);
    if (mark == '\0') continue;
    last = mark;
    if (brackets.Add(mark)) return absl::OkStatus();
  }
  const bool closes_array = last == ']' && brackets.ends_with_stray() && !may_hold_other_items;
  if (closes_array && std::exchange(in_array_, false)) return absl::OkStatus();
  if (brackets.empty() && !in_array_) return absl::OkStatus();
  return Invalid("never ends: is the file cut short, or a closing bracket missing?");
}

}  // namespace cistern
