// The kinds of value that flags take.
#pragma once

#include <CLI/CLI.hpp>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>

#include "scheduler/plan/byte_size.h"

namespace cistern {

inline constexpr int kMaxCount = 1 << 20;
inline constexpr int kMaxTokens = 1 << 30;
inline constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

template <typename Target>
void AddCount(CLI::App& command, const char* name, Target& target, int most, const char* help) {
  command.add_option(name, target, help)
      ->check(CLI::Range(1, most).description(""))
      ->type_name("N");
}

inline void AddSize(CLI::App& command, const char* name, std::optional<int64_t>& target,
                    int64_t least, int64_t most, const char* help) {
  const auto set = [=, &target](const std::string& text) {
    const absl::StatusOr<int64_t> bytes = ParseByteSize(text);
    if (!bytes.ok()) throw CLI::ValidationError(name, std::string(MessageOf(bytes.status())));
    if (*bytes < least || *bytes > most) {
      throw CLI::ValidationError(name, fmt::format("must be from {} to {} bytes", least, most));
    }
    target = *bytes;
  };
  command.add_option_function<std::string>(name, set, help)->type_name("SIZE");
}

// An empty path, as from an unset variable, must not pass for a flag that was left out.
inline CLI::Option* AddFile(CLI::App& command, const char* name, std::string& path,
                            const char* help) {
  const auto is_named = [](const std::string& text) -> std::string {
    return text.empty() ? "needs a file's path" : "";
  };
  return command.add_option(name, path, help)->check(is_named)->type_name("FILE");
}

template <typename Enum>
void AddChoice(CLI::App& command, const char* name, Enum& target,
               const std::map<std::string, Enum>& values, const char* help) {
  const auto set = [values, &target](const std::string& text) { target = values.at(text); };
  command.add_option_function<std::string>(name, set, help)
      ->check(CLI::IsMember(values))
      ->type_name("");
}

}  // namespace cistern
