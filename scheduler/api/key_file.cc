#include "scheduler/api/key_file.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "common/os/file.h"

namespace cistern {

absl::Status CheckKey(std::string_view key) {
  if (key.size() <= kMaxKeyBytes && std::ranges::all_of(key, absl::ascii_isgraph)) {
    return absl::OkStatus();
  }
  return Invalid("a key is up to {} printable ASCII characters, with no spaces", kMaxKeyBytes);
}

absl::StatusOr<std::vector<std::string>> ReadKeyFile(const std::string& path) {
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(path));
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}}, &text);
  std::vector<std::string> keys;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    std::string key(absl::StripAsciiWhitespace(line));
    if (key.empty() || key.starts_with('#')) continue;
    RETURN_IF_ERROR(WithContext(CheckKey(key), fmt::format("{}: line {}", path, number)));
    if (keys.size() == kMaxKeysInFile) return Invalid("{}: has over {} keys", path, kMaxKeysInFile);
    keys.push_back(std::move(key));
  }
  if (keys.empty()) return Invalid("{}: has no key", path);
  return keys;
}

}  // namespace cistern
