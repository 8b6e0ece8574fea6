#pragma once

#include <iconv.h>

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "common/status.h"

namespace cistern {

inline constexpr std::string_view kDefaultEncoding = "UTF-8";

// Converts a stream of bytes to UTF-8 with the C library's iconv.
//
// Bytes that are invalid in the encoding are neither dropped nor replaced with a valid character:
// they leave invalid UTF-8 in the result. So the row that holds them fails, and no other row does.
class TextDecoder {
 public:
  // `encoding` is a name that `iconv -l` lists.
  static absl::StatusOr<TextDecoder> Open(std::string_view encoding);

  // Holds back an incomplete character for the next call, unless `is_last`.
  std::string Decode(std::string_view bytes, bool is_last);

 private:
  using Converter = std::unique_ptr<void, int (*)(iconv_t)>;

  explicit TextDecoder(iconv_t converter) : converter_(converter, iconv_close) {}

  int Convert(char** bytes, size_t* num_bytes, std::string& text);

  Converter converter_;  // Null for UTF-8, which needs no conversion.
  size_t code_unit_bytes_ = 1;
  bool is_shift_jis_ = false;
  std::string pending_;
};

}  // namespace cistern
