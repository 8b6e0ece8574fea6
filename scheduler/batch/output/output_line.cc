#include "scheduler/batch/output/output_line.h"

#include <iterator>
#include <nlohmann/json.hpp>
#include <string>

namespace cistern {
namespace {

using Json = nlohmann::json;

constexpr size_t kKeptBytes = 64;

// Feeds one line of a file to the JSON parser a byte at a time, so the line is never held whole.
class LineIterator {
 public:
  // NOLINTBEGIN(readability-identifier-naming): the standard fixes these names.
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = char;
  // NOLINTEND(readability-identifier-naming)

  struct Line {
    std::streambuf& file;
    std::string start;  // Its first kKeptBytes.
    int64_t num_bytes = 0;
    bool is_zeros = true;
  };

  explicit LineIterator(Line* line = nullptr) : line_(line) {}

  char operator*() const { return static_cast<char>(line_->file.sgetc()); }
  LineIterator& operator++() {
    const char byte = static_cast<char>(line_->file.sbumpc());
    if (line_->start.size() < kKeptBytes) line_->start += byte;
    ++line_->num_bytes;
    line_->is_zeros &= byte == '\0';
    return *this;
  }
  bool operator==(const LineIterator& other) const { return at_end() == other.at_end(); }

  bool at_end() const {
    return line_ == nullptr || line_->file.sgetc() == EOF || line_->file.sgetc() == '\n';
  }

 private:
  Line* line_;
};

bool StartsAsARow(std::string_view start) {
  const std::string opening = fmt::format(R"({{"id":"{})", kRowIdPrefix);
  return opening.starts_with(start) ||
         (start.starts_with(opening) && StartsWithIdVersion(start.substr(opening.size())));
}

}  // namespace

OutputLine ReadOutputLine(std::streambuf& file) {
  const auto keep = [](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth == 1 && event == Json::parse_event_t::key) return parsed == "id" || parsed == "error";
    return depth <= 1;
  };
  LineIterator::Line line{.file = file};
  LineIterator rest(&line);
  const Json row = Json::parse(rest, LineIterator(), keep, /*allow_exceptions=*/false);
  OutputLine result{.is_object = row.is_object() && rest.at_end()};
  while (!rest.at_end()) ++rest;
  result.has_newline = file.sbumpc() == '\n';
  result.num_bytes = line.num_bytes + (result.has_newline ? 1 : 0);
  result.is_blank = line.start.empty() || line.start == "\r";
  result.starts_as_a_row = line.is_zeros || StartsAsARow(line.start);
  result.starts_as_an_object = line.is_zeros || line.start.starts_with('{');
  if (result.is_object && row.contains("id") && row["id"].is_string() && row.contains("error")) {
    result.id = RowId::Parse(row["id"].get<std::string>());
    result.failed = !row["error"].is_null();
  }
  return result;
}

}  // namespace cistern
