#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/ids.h"
#include "common/status.h"

namespace cistern::tokenizer {

// Bounds the tables that a file can ask for. The largest vocabularies in use have an eighth of it.
inline constexpr TokenId kMaxVocabSize = 1 << 21;

// A view of one value in a tokenizer's files. Every error names the value's path.
class Setting {
 public:
  explicit Setting(const nlohmann::json& root) : value_(&root) {}

  // A member that is not there reads as null.
  Setting operator[](std::string_view key) const;

  bool is_null() const;
  bool is_empty() const;  // Null, false, zero or "".
  const std::string& path() const { return path_; }

  absl::StatusOr<bool> AsBool(bool if_null) const;
  absl::StatusOr<TokenId> AsTokenId() const;
  absl::StatusOr<std::string_view> AsString() const;
  absl::StatusOr<std::vector<Setting>> AsList() const;
  absl::StatusOr<std::vector<std::string>> Keys() const;  // Of an object. Null has none.

  // The steps of a stage: none if it is null, and otherwise itself, or the steps in the list
  // `list_key` if its type is "Sequence".
  absl::StatusOr<std::vector<Setting>> AsSteps(std::string_view list_key) const;

  // The error for a value that is well formed, but not one that we can follow.
  absl::Status Unsupported() const;

 private:
  Setting(const nlohmann::json* value, std::string path) : value_(value), path_(std::move(path)) {}

  const nlohmann::json* value_;  // Null if missing.
  std::string path_;
};

}  // namespace cistern::tokenizer
