#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/status.h"
#include "scheduler/json/reader.h"

namespace cistern {

// Bounds on what is read, so that the memory it takes is bounded. The validator's are tighter.
inline constexpr size_t kMaxFields = 256;
inline constexpr size_t kMaxFieldNameBytes = 128;
inline constexpr size_t kMaxListItems = 2048;

// Each is a FieldError for `field` if the value has another type.
absl::Status Convert(JsonValue value, std::string_view field, bool& out);
absl::Status Convert(JsonValue value, std::string_view field, int64_t& out);
absl::Status Convert(JsonValue value, std::string_view field, uint64_t& out);  // Negatives wrap.
absl::Status Convert(JsonValue value, std::string_view field, double& out);
absl::Status Convert(JsonValue value, std::string_view field, std::string& out);
absl::Status Convert(JsonValue value, std::string_view field, std::vector<int64_t>& out);

// A list of strings, or one string.
absl::Status Convert(JsonValue value, std::string_view field, std::vector<std::string>& out);

// An object from token ids to numbers.
absl::Status Convert(JsonValue value, std::string_view field,
                     std::vector<std::pair<int64_t, double>>& out);

template <typename T>
absl::Status Convert(JsonValue value, std::string_view field, std::optional<T>& out) {
  return Convert(value, field, out.emplace());
}

// "field: must be `expected`, not a string".
absl::Status WrongType(JsonValue value, std::string_view field, std::string_view expected);

// Reads a JSON object of a request, field by field. Null means unset, and of two fields with one
// name the last counts. The first error is kept for Finish, which also refuses any field that no
// call has named: what is not understood might have changed the answer.
class Fields {
 public:
  // `path` names the object in errors, and is empty for the body. With `ignore_unknown`, Finish
  // lets the fields pass that no call has named.
  explicit Fields(JsonValue object, std::string path = "", bool ignore_unknown = false);

  // For an object within this one.
  Fields Inner(JsonValue object, std::string path) const {
    return Fields(object, std::move(path), ignore_unknown_);
  }

  // How many fields the object has, taken or not.
  size_t size() const { return fields_.size(); }

  // Null if the field is unset.
  JsonValue Take(std::string_view name);

  // Leaves `out` as it is if the field is unset.
  template <typename T>
  void Read(std::string_view name, T& out) {
    const JsonValue value = Take(name);
    if (!value.is(JsonValue::Type::kNull)) Update(Convert(value, PathOf(name), out));
  }

  // For fields that cannot change the answer.
  void Ignore(std::initializer_list<std::string_view> names);

  // For fields that are not supported. Each may have one of the `neutral` values, written as
  // compact JSON, which ask for what happens anyway.
  void Refuse(std::initializer_list<std::string_view> names,
              std::initializer_list<std::string_view> neutral);

  // For other servers' fields. One that has a `neutral` value is taken, and any other is left as
  // unknown. Returns whether one was taken.
  bool AllowNeutral(std::initializer_list<std::string_view> names,
                    std::initializer_list<std::string_view> neutral);

  // The fields that are set, and that no call has named yet.
  std::vector<std::pair<std::string, JsonValue>> TakeRest();

  void Update(const absl::Status& status) { status_.Update(status); }
  std::string PathOf(std::string_view name) const;
  absl::Status Finish();

 private:
  std::string path_;
  std::vector<std::pair<std::string, JsonValue>> fields_;  // A value is null once it is taken.
  absl::Status status_;
  bool ignore_unknown_;
};

}  // namespace cistern
