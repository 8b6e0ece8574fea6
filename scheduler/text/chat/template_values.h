#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "common/status.h"
#include "common/units.h"
#include "scheduler/json/reader.h"
#include "scheduler/text/chat/chat.h"

namespace cistern {

// Converts the JSON in one chat to the values that a template reads. A value takes many times the
// bytes of its JSON, so each is counted against a budget before it is made. Going over the budget
// is OUT_OF_RANGE. The text of strings is not counted, as it is no larger than the body.
class TemplateValueReader {
 public:
  // With the allocator's overhead: a value and the object that it points to, and a message and its
  // two strings.
  static constexpr int64_t kValueBytes = 192;
  static constexpr int64_t kMessageBytes = sizeof(ChatMessage) + 64;

  // `field` is the one that errors name.
  TemplateValueReader(int64_t body_bytes, std::string_view field)
      : body_bytes_(body_bytes), bytes_left_(budget_bytes()), field_(field) {}

  void set_field(std::string_view field) { field_ = field; }
  int64_t budget_bytes() const { return body_bytes_ + 4 * kMiB; }

  // For what the caller builds around the values.
  absl::Status Spend(size_t bytes);

  absl::StatusOr<jinja::Value> ToValue(JsonValue json);

  // `json` is an object. Of two fields with one name, the last gives the value.
  absl::StatusOr<jinja::Dict> ToDict(JsonValue json);

 private:
  absl::StatusOr<jinja::List> ToList(JsonValue json);

  int64_t body_bytes_;
  int64_t bytes_left_;
  std::string_view field_;
};

}  // namespace cistern
