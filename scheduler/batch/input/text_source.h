#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "common/status.h"
#include "scheduler/batch/input/text_decoder.h"

namespace cistern {

// Returns the next bytes of a file with each call, and an empty string at its end.
using ByteSource = std::function<absl::StatusOr<std::string>()>;

// Reads a file as UTF-8, with "\n" for each line ending. Bytes that are invalid in the file's
// encoding are invalid in the result too. It reads only when asked, so rows from a pipe are not
// delayed.
class TextSource {
 public:
  // A byte order mark takes precedence over `encoding`. An archive or another binary format that
  // is known by its first bytes is refused by name.
  static absl::StatusOr<TextSource> Open(ByteSource bytes, std::string_view encoding);

  const std::string& encoding() const { return encoding_; }

  // The next piece: one space, one JSON punctuation mark, or a run of other bytes. It is empty at
  // the end or after an error, and valid until the next call.
  std::string_view Peek();
  void Skip(std::string_view peeked) { position_ += peeked.size(); }

  // The text that has been read and not skipped. ReadMore adds to it, or returns false.
  std::string_view buffered() const { return std::string_view(text_).substr(position_); }
  bool ReadMore();

  // The error that ended the reading, if any.
  const absl::Status& status() const { return status_; }

 private:
  TextSource(ByteSource bytes, std::string_view encoding, TextDecoder decoder)
      : bytes_(std::move(bytes)), encoding_(encoding), decoder_(std::move(decoder)) {}

  void Append(std::string_view bytes);

  ByteSource bytes_;
  std::string encoding_;
  TextDecoder decoder_;
  absl::Status status_;
  bool at_end_ = false;
  bool ended_with_return_ = false;  // A read may end between the two bytes of a CRLF.
  std::string text_;
  size_t position_ = 0;
};

// Whether editors leave this character around rows: white space, a no-break space, a byte order
// mark or a Ctrl-Z.
bool IsSpace(std::string_view character);

// `text` without such characters at its start.
std::string_view SkipSpaces(std::string_view text);

}  // namespace cistern
