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
  int64_t number = 0;     // From 1. Blank lines are not rows.
  int64_t line = 0;       // Where it starts, from 1.
  bool is_item = false;   // It is one of several that may share a line, as in an array.
  std::string text;       // Without the spaces around it, and cut if it is too long.
  int64_t num_bytes = 0;  // Before it was cut.
  uint64_t digest = 0;    // Of all of it. It does not depend on how the file was saved.
};

// Finds where each row begins and ends, so that a broken one spoils no other.
class RowSplitter {
 public:
  // Reads the start of the file, and refuses one in another format.
  static absl::StatusOr<RowSplitter> Open(ByteSource bytes, InputFormat format);

  bool is_json_read_as_text() const { return is_json_read_as_text_; }

  // The next row, of which it holds at most `max_bytes`, or none at the end.
  absl::StatusOr<std::optional<RowText>> Next(int64_t max_bytes);

 private:
  class Builder;

  RowSplitter(TextSource source, InputFormat format);

  void Skip(std::string_view peeked);
  bool SkipToRow();
  void ReadLine(Builder& row);
  absl::Status ReadItem(Builder& row);
  void ReadRestOfBrokenItem(Builder& row, int64_t indent);

  TextSource source_;
  InputFormat format_;
  bool has_items_;
  bool is_json_read_as_text_;
  bool in_array_ = false;
  int64_t line_ = 1;
  std::optional<int64_t> indent_ = 0;  // Set while only spaces have been skipped on this line.
  int64_t num_rows_ = 0;
};

}  // namespace cistern
