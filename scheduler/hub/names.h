// Validates the names that become paths in the hub cache. A name that passes cannot lead outside
// its folder.
#pragma once

#include <absl/strings/ascii.h>

#include <algorithm>
#include <string_view>

namespace cistern {

inline constexpr const char* kAdapterFile = "adapter_config.json";

inline bool IsLowerHex(std::string_view text) {
  return text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

inline bool IsSha1(std::string_view text) { return text.size() == 40 && IsLowerHex(text); }
inline bool IsSha256(std::string_view text) { return text.size() == 64 && IsLowerHex(text); }
inline bool IsHash(std::string_view text) { return IsSha1(text) || IsSha256(text); }
inline bool IsCommit(std::string_view text) { return IsSha1(text); }

inline bool IsNameCharacter(char letter) {
  return absl::ascii_isalnum(letter) || letter == '-' || letter == '_' || letter == '.';
}

// One component of a path, and not a hidden one.
inline bool IsPlainName(std::string_view text) {
  return !text.empty() && text.front() != '.' && std::ranges::all_of(text, IsNameCharacter);
}

// "owner/name".
inline bool IsModelId(std::string_view text) {
  const size_t slash = text.find('/');
  return slash != std::string_view::npos && IsPlainName(text.substr(0, slash)) &&
         IsPlainName(text.substr(slash + 1));
}

// As in git, it may have slashes: "refs/pr/1".
inline bool IsRevision(std::string_view text) {
  return !text.empty() && !text.starts_with('/') && !text.starts_with('.') &&
         !text.ends_with('/') && text.find("/.") == std::string_view::npos &&
         std::ranges::none_of(text, absl::ascii_iscntrl);
}

// A file that may be in a sub-folder: "Q4_K_M/model.gguf".
inline bool IsPathInRepository(std::string_view text) {
  return IsRevision(text) && text.find("//") == std::string_view::npos;
}

}  // namespace cistern
