#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/gguf/gguf_file.h"
#include "common/status.h"

namespace cistern {

// The keys that start with the architecture's name, such as llama.block_count, which are asked for
// without that prefix. It records which were asked for, so that none is silently left out.
//
// As in ConfigReader, the first problem is kept, and later reads return harmless values.
class GgufSettings {
 public:
  GgufSettings(const GgufFile& file, std::string_view architecture)
      : file_(file), prefix_(std::string(architecture) + ".") {}

  std::string KeyOf(std::string_view name) const { return prefix_ + std::string(name); }
  bool Has(std::string_view name) const { return file_.Has(KeyOf(name)); }
  bool IsArray(std::string_view name) const;

  // One without a fallback is required. An integer may be an array that has it for each layer.
  int64_t Integer(std::string_view name, std::optional<int64_t> fallback = {});
  double Number(std::string_view name, std::optional<double> fallback = {});
  bool Flag(std::string_view name, bool fallback);
  std::string Text(std::string_view name, std::string_view fallback);
  std::vector<int64_t> Integers(std::string_view name);  // One for each layer.

  // For a key that cannot change an answer.
  void Skip(std::string_view name) { asked_.insert(KeyOf(name)); }

  // Refuses any other value. A missing key passes.
  void Require(std::string_view name, double supported);

  void Refuse(std::string_view name, std::string_view reason);
  void Fail(const absl::Status& status) { status_.Update(status); }

  // The first problem, if there was one. A key that was not asked for is one, unless it is zero or
  // false, which is how files say that a feature is not used.
  absl::Status Finish();

 private:
  template <typename T>
  T Take(std::string_view name, absl::StatusOr<T> value, T harmless);

  const GgufFile& file_;
  std::string prefix_;
  std::set<std::string, std::less<>> asked_;
  absl::Status status_;
};

}  // namespace cistern
