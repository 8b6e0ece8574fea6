#pragma once

#include <utility>

#include "common/status.h"

namespace cistern::jinja {

// The exception that the parser and the evaluator throw. Template turns it into a status, so it
// never leaves this folder.
struct Error {
  absl::StatusCode code = absl::StatusCode::kInvalidArgument;
  std::string message;
  bool raised = false;  // The template called raise_exception. Its message is kept unchanged.
};

[[noreturn]] void Throw(absl::StatusCode code, fmt::string_view format, fmt::format_args args);

// Throws INVALID_ARGUMENT, for a template that is wrong, or wrong for its input.
template <typename... Args>
[[noreturn]] void Fail(fmt::format_string<Args...> format, Args&&... args) {
  Throw(absl::StatusCode::kInvalidArgument, format, fmt::make_format_args(args...));
}

// Throws OUT_OF_RANGE, for a render that has reached a limit.
template <typename... Args>
[[noreturn]] void FailLimit(fmt::format_string<Args...> format, Args&&... args) {
  Throw(absl::StatusCode::kOutOfRange, format, fmt::make_format_args(args...));
}

// Counts one level of recursion for as long as it lives.
class Nesting {
 public:
  Nesting(int& depth, int max_depth, absl::StatusCode code) : depth_(depth) {
    if (depth >= max_depth) {
      Throw(code, "the template nests more than {} deep", fmt::make_format_args(max_depth));
    }
    ++depth_;
  }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

// The start of a text, cut between characters, for quoting in an error message.
std::string_view Excerpt(std::string_view text, size_t max_bytes = 64);

}  // namespace cistern::jinja
