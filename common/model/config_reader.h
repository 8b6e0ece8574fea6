#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/status.h"

namespace cistern {

inline constexpr int kMaxPositions = 1 << 26;

// Typed access to one object of config.json. A field that is null counts as absent, and one without
// a fallback is required. The first problem is kept in `error`, under the field's name; reads then
// go on returning harmless values, so that a family can be written as a list of assignments.
class ConfigReader {
 public:
  // Both arguments must outlive the reader and those that Object() returns.
  ConfigReader(const nlohmann::json& object, absl::Status* error)
      : ConfigReader(&object, "", error) {}

  // Whether the field is present and is not an empty object.
  bool Has(std::string_view field) const;

  // For the few fields in which null means something other than the fallback.
  bool IsNull(std::string_view field) const;

  // Whether the field has a value that does something: not false, 0, 1 or empty.
  bool IsSet(std::string_view field) const;

  bool IsText(std::string_view field) const;

  // The names of the object's fields, in sorted order.
  std::vector<std::string> Fields() const;

  // An integer from 1 to `max`.
  int Size(std::string_view field, int max, std::optional<int> fallback = {}) const;
  std::vector<int> Sizes(std::string_view field, int count, int max) const;
  int64_t Integer(std::string_view field, int64_t fallback) const;
  double PositiveNumber(std::string_view field, std::optional<double> fallback = {}) const;
  std::vector<float> PositiveNumbers(std::string_view field, int count) const;
  bool Flag(std::string_view field, bool fallback) const;

  // Each is empty if the field is absent.
  std::string Text(std::string_view field) const;
  std::vector<std::string> Texts(std::string_view field) const;
  std::vector<std::string> NestedTexts(std::string_view field) const;  // From a list of lists.

  // Refuses the other value.
  void RequireFlag(std::string_view field, bool supported) const;

  // A string that must be among `supported`, whose first entry is the fallback.
  std::string OneOf(std::string_view field, const std::vector<std::string_view>& supported) const;

  // A list of such strings. An absent one is empty.
  std::vector<std::string> EachOneOf(std::string_view field,
                                     const std::vector<std::string_view>& supported) const;

  // An absent object reads as an empty one.
  ConfigReader Object(std::string_view field) const;

  void Refuse(std::string_view field, std::string_view reason) const;

 private:
  ConfigReader(const nlohmann::json* object, std::string prefix, absl::Status* error)
      : object_(object), prefix_(std::move(prefix)), error_(error) {}

  const nlohmann::json* Find(std::string_view field) const;
  void RefuseValue(std::string_view field, std::string_view expected) const;
  bool CheckSupported(std::string_view field, const nlohmann::json& value,
                      const std::vector<std::string_view>& supported) const;

  const nlohmann::json* object_;  // Null if absent.
  std::string prefix_;
  absl::Status* error_;
};

}  // namespace cistern
