#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "common/status.h"

namespace cistern {

// Gives up to a few KiB of a file's bytes with each call, and none at its end.
using ByteSource = std::function<absl::StatusOr<std::string>()>;

// Reads UTF-8 or UTF-16 as UTF-8, with "\n" for each line ending. What is not valid in the file is
// not valid in the result either. It waits for no more of the file than it must.
class TextSource {
 public:
  explicit TextSource(ByteSource bytes) : bytes_(std::move(bytes)) {}

  // The next piece: one space, one of JSON's punctuation marks, or a run of other bytes. Empty at
  // the end or after an error. Valid until the next call.
  std::string_view Peek();
  void Skip(std::string_view peeked) { position_ += peeked.size(); }

  // All that has been read and not skipped. ReadMore adds to it, or returns false.
  std::string_view buffered() const { return std::string_view(text_).substr(position_); }
  bool ReadMore();

  // An error names what the file is instead, if that is known.
  const absl::Status& status() const { return status_; }

 private:
  enum class Encoding : uint8_t { kUnknown, kUtf8, kUtf16Little, kUtf16Big };

  absl::Status DetectEncoding();
  void Decode();
  size_t DecodeUtf16(std::string& out) const;

  ByteSource bytes_;
  absl::Status status_;
  Encoding encoding_ = Encoding::kUnknown;
  bool at_end_ = false;
  bool after_return_ = false;
  std::string undecoded_;
  std::string text_;
  size_t position_ = 0;
};

// What editors leave around a row: white space, a no-break space, a byte order mark or a Ctrl-Z.
bool IsSpace(std::string_view character);

// `text` from its first character that is none of those.
std::string_view SkipSpaces(std::string_view text);

}  // namespace cistern
