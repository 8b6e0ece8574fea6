#include "scheduler/text/reply/matchers.h"

#include <absl/strings/ascii.h>

#include <utility>

namespace cistern {
namespace {

void SkipSpaces(std::string_view& text) {
  while (!text.empty() && absl::ascii_isspace(text.front())) text.remove_prefix(1);
}

}  // namespace

bool MarkerFinder::Feed(char byte, std::string& text) {
  if (is_in_marker() && byte != marker_[num_matched_]) text += Take();
  held_ += byte;
  if (byte == marker_[num_matched_]) return ++num_matched_ == marker_.size();
  if (!absl::ascii_isspace(byte)) {
    text += held_;
    held_.clear();
  } else if (held_.size() > max_spaces_) {
    text += held_.front();
    held_.erase(0, 1);
  }
  return false;
}

std::string MarkerFinder::Take() {
  num_matched_ = 0;
  return std::exchange(held_, {});
}

PhraseMatcher::Result PhraseMatcher::Feed(char byte) {
  if (absl::ascii_isspace(byte)) return Result::kMore;
  Result result = Result::kNeither;
  for (size_t i = 0; i < rests_.size(); ++i) {
    std::string_view& rest = rests_[i];
    SkipSpaces(rest);
    if (rest.empty() || !(rest.front() == '#' ? absl::ascii_isalnum(byte) : rest.front() == byte)) {
      rest = {};
      continue;
    }
    rest.remove_prefix(1);
    SkipSpaces(rest);
    if (rest.empty()) return i < 2 ? Result::kFirst : Result::kSecond;
    result = Result::kMore;
  }
  return result;
}

}  // namespace cistern
