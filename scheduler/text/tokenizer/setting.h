#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/ids.h"
#include "common/status.h"

namespace cistern::tokenizer {

// Limits the size of the tables that a file can make us allocate. The largest vocabularies in use
// have an eighth of this.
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
  absl::StatusOr<std::vector<std::string>> Keys() const;  // An object's keys. Null has none.

  // Reads this value as the steps of a stage. Null has none. A value of type "Sequence" has the
  // steps in its member `list_key`. Any other value is a single step.
  absl::StatusOr<std::vector<Setting>> AsSteps(std::string_view list_key) const;

  // The error for a value that is well formed, but that Cistern does not implement.
  absl::Status Unsupported() const;

 private:
  Setting(const nlohmann::json* value, std::string path) : value_(value), path_(std::move(path)) {}

  const nlohmann::json* value_;  // Null if missing.
  std::string path_;
};

}  // namespace cistern::tokenizer
