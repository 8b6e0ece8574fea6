#include "scheduler/text/jinja/error.h"

#include "common/utf8.h"

namespace cistern::jinja {

void Throw(absl::StatusCode code, fmt::string_view format, fmt::format_args args) {
  throw Error{.code = code, .message = fmt::vformat(format, args)};
}

std::string_view Excerpt(std::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return text;
  while (max_bytes > 0 && IsContinuationByte(text[max_bytes])) --max_bytes;
  return text.substr(0, max_bytes);
}

}  // namespace cistern::jinja
