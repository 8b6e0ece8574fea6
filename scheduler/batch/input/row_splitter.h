#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "common/status.h"
#include "scheduler/batch/input/text_source.h"

namespace cistern {

enum class InputFormat : uint8_t {
  kJson,  // JSON Lines, an array, or objects that each take several lines.
  kText,  // A prompt a line.
};

// A row of the input, not yet parsed.
struct RowText {
  InputFormat format = InputFormat::kJson;
  std::string encoding;   // The file's, for error messages. `text` has been converted to UTF-8.
  int64_t number = 0;     // From 1. Blank lines are not rows.
  int64_t line = 0;       // The line on which it starts, from 1.
  bool is_item = false;   // Brackets delimit it, as in an array, and line endings do not.
  std::string text;       // Without the spaces around it, and truncated if it is too long.
  int64_t num_bytes = 0;  // Before truncation.
  uint64_t digest = 0;    // Of the whole row. The file's encoding and layout do not affect it.
};

// Finds where each row begins and ends without parsing it, so that a broken row affects no other.
// If a mistake hides where a row ends, that is an error of the whole file.
class RowSplitter {
 public:
  // Reads the start of the file, and refuses a file in another format. `encoding` is as for
  // TextSource::Open.
  static absl::StatusOr<RowSplitter> Open(ByteSource bytes, InputFormat format,
                                          std::string_view encoding);

  // Whether a file that is read as a prompt a line looks like JSON.
  bool is_json_read_as_text() const { return is_json_read_as_text_; }

  // Returns the next row, truncated to `max_bytes`, or nothing at the end of the file.
  absl::StatusOr<std::optional<RowText>> Next(int64_t max_bytes);

 private:
  class Builder;

  RowSplitter(TextSource source, InputFormat format);

  void Skip(std::string_view peeked);
  bool SkipToRow();
  void ReadLine(Builder& row);
  absl::Status ReadItem(Builder& row);

  TextSource source_;
  InputFormat format_;
  bool has_items_;
  bool is_json_read_as_text_;
  bool in_array_ = false;
  int64_t line_ = 1;
  int64_t num_rows_ = 0;
};

}  // namespace cistern
